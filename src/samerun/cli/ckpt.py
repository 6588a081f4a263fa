"""`samerun ckpt`."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Explain, compare and convert checkpoints.")

_CHECKPOINT = "A file, a folder or a Paddle prefix."
_SETTINGS = (
    "lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "alpha", "centered", "rho", "lr_decay",
    "initial_accumulator_value",
)  # fmt: skip
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result as JSON.")]


class WeightLayout(str, enum.Enum):
    TORCH = "torch"
    PADDLE = "paddle"


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help=_CHECKPOINT)],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    json_file: JsonFile = None,
) -> None:
    """Say what a checkpoint holds, and what it is good for.

    Needs neither torch nor Paddle, and never runs anything from the file.
    """
    from samerun.api import ckpt

    raise typer.Exit(ckpt.inspect(path, tensors=tensors, json_file=json_file))


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(help=_CHECKPOINT)],
    b: Annotated[Path, typer.Argument(help="Another, in any format.")],
    tolerance: Annotated[float, typer.Option(metavar="X", min=0, help="Ignore changes of up to this much.")] = 0.0,
    json_file: JsonFile = None,
) -> None:
    """Compare two checkpoints by name.

    Lists what is missing, reshaped, changed or not finite. Exit status: 0 identical, 1 different, 2 no conclusion.
    """
    from samerun.api import ckpt

    raise typer.Exit(ckpt.diff(a, b, tolerance=tolerance, json_file=json_file))


def _pair(text: str, option: str) -> tuple[str, str]:
    left, equals, right = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"{text!r} has no '='.", param_hint=option)
    return left, right


def _setting(text: str) -> tuple[str, Any]:
    key, value = _pair(text, "--set")
    if key not in _SETTINGS:
        raise typer.BadParameter(f"{key!r} is none of {', '.join(_SETTINGS)}.", param_hint="--set")
    try:
        parts = [json.loads(p) if p in ("true", "false") else float(p) for p in value.lower().strip("[]()").split(",")]
    except ValueError:
        parts = []
    if len(parts) != (2 if key == "betas" else 1) or not all(0 <= part < float("inf") for part in parts):
        example = "betas=0.9,0.98" if key == "betas" else "lr=3e-4 or nesterov=true"
        raise typer.BadParameter(f"{value!r} is no value for {key}. For example: {example}.", param_hint="--set")
    return key, tuple(parts) if key == "betas" else parts[0]


def _repeated(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"{text} May be repeated.")


@app.command()
def convert(
    src: Annotated[Path, typer.Argument(help=_CHECKPOINT)],
    dst: Annotated[Path, typer.Argument(help="A .pt, .pdparams, .pdopt or .safetensors file, or a folder.")],
    like: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A checkpoint of the target model, for its names and shapes.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The weights that an optimizer's file belongs to.")
    ] = None,
    linear: Annotated[list[str] | None, _repeated("NAME", "A matrix to transpose; * is a wildcard.")] = None,
    embedding: Annotated[list[str] | None, _repeated("NAME", "A matrix to keep as it lies.")] = None,
    rename: Annotated[list[str] | None, _repeated("OLD=NEW", "Replace a part of the names.")] = None,
    settings: Annotated[list[str] | None, _repeated("KEY=VALUE", "An optimizer setting, such as lr.", "--set")] = None,
    key: Annotated[str | None, typer.Option(metavar="KEY", help="Which weights of a bundle, such as ema.")] = None,
    source: Annotated[
        WeightLayout | None, typer.Option("--from", help="The layout of SRC, where it does not say.")
    ] = None,
    layout: Annotated[WeightLayout | None, typer.Option(help="That of a safetensors DST.  [default: as SRC]")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace DST if it exists.")] = False,
) -> None:
    """Move weights and optimizer state between torch, Paddle and safetensors.

    If DST is a folder, a BERT, ERNIE or NeZha goes from transformers to PaddleNLP or back, with its config and
    tokenizer. Where a file alone cannot tell, it refuses and names the option that settles it.
    """
    from samerun.api import ckpt
    from samerun.checkpoints.convert import Hints

    hints = Hints(
        like=like,
        weights=weights,
        linear=linear or (),
        embedding=embedding or (),
        rename=tuple(_pair(text, "--rename") for text in rename or ()),
        settings=dict(map(_setting, settings or ())),
        key=key,
        layout=layout.value if layout else None,
        source_layout=source.value if source else None,
    )
    raise typer.Exit(ckpt.convert(src, dst, hints, force=force))
