import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from gradkit.core import GradkitError, Mesh
from gradkit.core.ranks.exchanges import gather_objects
from gradkit.core.ranks.mesh import as_mesh
from gradkit.core.ranks.team import CPU, Team
from testing.fake_world import fake_world
from testing.layouts import device_mesh


def test_one_process_needs_no_process_group():
    mesh = Mesh.create({"dp": 1, "tp": 1})
    assert (mesh.axis_names, mesh.size(), mesh.size("dp"), mesh.rank(("dp", "tp"))) == (("dp", "tp"), 1, 1, 0)
    assert as_mesh(None).axis_names == ("dp",)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Mesh.create({"dp": 2}), "world has 1"),
        (lambda: Mesh.create({"dp": -1, "tp": -1}), "positive integer"),
        (lambda: Mesh.create({"dp": 1}).size("tp"), r"Unknown axis 'tp'.*\('dp',\)"),
        (lambda: Mesh.create({"dp": 1}).size(("dp", "dp")), "twice"),
        (lambda: Mesh.create({"dp": 1}).group("dp"), "init_process_group"),
        (lambda: Mesh.from_groups({"dp": dist.GroupMember.NON_GROUP_MEMBER}), "that rank 0 is in"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(GradkitError, match=message):
        mistake()


def members(group):
    """The ranks of a group, as a real collective over it finds them."""
    found = [torch.tensor(0) for _ in range(group.size())]
    dist.all_gather(found, torch.tensor(dist.get_rank()), group)
    return [rank.item() for rank in found]


def describe(kind):
    grid = device_mesh(dp=2, cp=1, tp=2)
    groups = {name: grid.get_group(name) for name in grid.mesh_dim_names}
    mesh = {
        "create": lambda: Mesh.create({"dp": 2, "cp": 1, "tp": 2}),
        "groups": lambda: Mesh.from_groups(groups),
        "groups and whole": lambda: Mesh.from_groups(groups, dist.group.WORLD),
        "DeviceMesh": lambda: as_mesh(grid),
    }[kind]()
    assert kind == "create" or all(mesh.group(name) is group for name, group in groups.items())
    axes = ["dp", "cp", "tp", ("cp", "dp"), ("tp", "dp"), None]
    return [(members(mesh.group(each)), mesh.rank(each), mesh.size(each)) for each in axes]


@pytest.mark.parametrize("kind", ["create", "groups", "groups and whole", "DeviceMesh"])
def test_every_kind_of_mesh_is_row_major(ranks, kind):
    for rank, found in enumerate(ranks(4, describe, kind)):
        dp, tp = ([rank % 2, rank % 2 + 2], rank // 2, 2), ([rank // 2 * 2, rank // 2 * 2 + 1], rank % 2, 2)
        assert found == [dp, ([rank], 0, 1), tp, dp, *[([0, 1, 2, 3], rank, 4)] * 2]


def test_axes_combine_within_a_larger_world():
    with fake_world(24, rank=17):
        shape = {"pp": 2, "dp": 3, "tp": 4}
        grid = DeviceMesh("cpu", torch.arange(24).view(2, 3, 4), mesh_dim_names=tuple(shape))
        for mesh in (Mesh.create(shape), as_mesh(grid)):
            assert dist.get_process_group_ranks(mesh.group(("pp", "dp"))) == [1, 5, 9, 13, 17, 21]
            assert mesh.rank(("pp", "dp")) == 4
        assert as_mesh(grid["dp", "tp"]).team().ranks == tuple(range(12, 24))


def lone_group():
    group = device_mesh(dp=2, tp=2).get_group("tp")
    mesh = as_mesh(group)
    return mesh.axis_names, mesh.group() is group, mesh.group("dp") is group


def test_a_process_group_is_a_mesh_of_one_axis(ranks):
    assert ranks(4, lone_group) == [(("dp",), True, True)] * 4


def overlapping_axes():
    grid = device_mesh(dp=2, tp=2)
    groups = {"dp": dist.group.WORLD, "ep": grid.get_group("tp")}
    with pytest.raises(GradkitError, match="whole="):
        Mesh.from_groups(groups)
    with pytest.raises(GradkitError, match="wider group"):
        Mesh.from_groups(groups, groups["ep"])
    with pytest.raises(GradkitError, match="cannot act as one"):
        Mesh.from_groups(groups, dist.group.WORLD).size(("dp", "ep"))


def test_overlapping_axes_need_a_whole_and_do_not_combine(ranks):
    ranks(4, overlapping_axes)


def groups_made_by_their_members():
    rank, found = dist.get_rank(), []
    for wanted in ([0, 3], [0, 1, 3]):  # so rank 1 has made fewer groups than the others
        if rank in wanted:
            found.append(members(Team(wanted).group))
    return found


def test_a_group_needs_only_its_members(ranks):
    both = [[0, 3], [0, 1, 3]]
    assert ranks(4, groups_made_by_their_members) == [both, both[1:], [], both]


def hosts_under_a_device_only_group():
    team = Team.of(dist.new_group(backend="cuda:gloo"))
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1), group=team.group)
    return gather_objects(team, dist.get_rank())


def test_hosts_agree_even_if_the_group_refuses_cpu_tensors(ranks):
    assert ranks(2, hosts_under_a_device_only_group) == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("backend", "has_gpu", "expected"),
    [
        ("cuda:fake", True, "cuda:3"),
        ("cpu:gloo,cuda:fake", True, "cuda:3"),
        ("cpu:gloo,cuda:fake", False, "cpu"),
        ("gloo", True, "cpu"),
    ],
)
def test_cpu_values_take_the_back_end_that_other_ranks_take(backend, has_gpu, expected, monkeypatch):
    with fake_world(1, backend=backend), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: has_gpu)
        patch.setattr(torch.cuda, "current_device", lambda: 3)
        assert Team.of(None).carrier(CPU) == torch.device(expected)
