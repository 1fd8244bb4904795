// libcublas and libcublasLt. torch looks at these two results. All their other functions do nothing.
extern "C" {

int cublasCreate_v2(void** handle) { return *handle = new char, 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}
}
