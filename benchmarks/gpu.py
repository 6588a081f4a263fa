"""On a GPU: what recording, `watch`, the guard and `--pin` add to a BERT-base step, and the trainer's speed."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import hotel_reviews

HERE = Path(__file__).parent
WARM_UP, TURNS, STEPS = 2, 18, 150


def output(*command: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def even_and_odd(precision: str, launcher: str, turns: int, *change: str) -> tuple[float, float]:
    """Mean seconds per step, so that what is done only now and then counts too."""
    script = [sys.executable, str(HERE / "bert_steps.py"), str(turns), "--size=12x768", "--batch=32x128"]
    seconds = json.loads(output(*launcher.split(), *script, f"--gpu={precision}", *change).splitlines()[0])[WARM_UP:]
    return statistics.mean(seconds[::2]), statistics.mean(seconds[1::2])


def overhead(precision: str) -> None:
    plain, peer = even_and_odd(precision, "", 4, "--peer")
    print(f"{precision}: DebugMode {peer / plain:.2f}x", flush=True)
    plain, guarded = even_and_odd(precision, "", TURNS, "--guard")
    print(f"{precision}: Guard {guarded / plain:.3f}x of {plain * 1000:.1f} ms", flush=True)
    for command in ("run", "watch"):
        followed, alone = even_and_odd(precision, f"samerun {command} --", TURNS, "--alternate")
        print(f"{precision}: {command} {followed / alone:.3f}x of {alone * 1000:.1f} ms", flush=True)
    pinned = statistics.mean(even_and_odd(precision, "samerun run --pin --", TURNS))
    print(f"{precision}: run --pin {pinned / plain:.3f}x of the guard's plain steps", flush=True)


def trainer(data: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hotel_reviews.split(data, folder)
        ours = hotel_reviews.train(hotel_reviews.write_config(folder, "12x768", STEPS), folder / "out")
        theirs = output(sys.executable, str(HERE / "masked_lm_peer.py"), name, "12x768", str(STEPS), "random")
    mine, peer = ours["samples_per_second"], float(theirs.split()[-1])
    print(f"masked LM: samerun {mine:.0f} samples/s, Trainer {peer:.0f}: {mine / peer:.2f}x", flush=True)


parser = hotel_reviews.parser(__doc__)
parser.add_argument("--only", nargs="+", choices=["fp32", "bf16", "trainer"], default=["fp32", "bf16", "trainer"])
arguments = parser.parse_args()
for part in arguments.only:
    if part == "trainer":
        trainer(arguments.data)
    else:
        overhead(part)
