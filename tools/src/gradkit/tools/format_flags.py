"""The flags for the formats of the optimizer's state."""

from typing import Annotated

from typer import Option

from gradkit.tools.choices import MasterName, MomentName

MasterFlag = Annotated[MasterName, Option(help="What each bf16 weight keeps beside it.")]
MomentFlag = Annotated[MomentName, Option(help="The format of AdamW's moments.")]
