"""Do random things to a job, and require after each round that its output equals a run from scratch.

PYTHONPATH=tests python tests/engine/random_updates.py FIRST_SEED N_SEEDS N_ROUNDS
"""

import importlib
import itertools
import json
import os
import random
import re
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import xxhash

from helpers import ROOT, Job, npy, read_tar, write_tar
from quick_runs import start
from wdsproc import WdsprocError
from wdsproc.analysis.verify import mark_for_repair, verify
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.viewer.overview import overview

# No sample is filtered by one step and rejected by another: an update does not look for a second reason to drop it.
FILTERABLE, REJECTABLE = range(0, 8, 2), range(1, 8, 2)
STEPS = """
    import json

    class Scale:
        def __init__(self, device, factor):
            self.factor = factor + int(open("untracked offset").read())
            self.constants = {"factor": self.factor}

        def __call__(self, batch):
            return {"": [value * self.factor for value in batch], "sum": [str(value.sum()) for value in batch]}

    def sieve(batch, keys, filtered, rejected):
        numbers = [int(key[:5]) + 2 * int(key[6:] or 0) for key in keys]  # A clip's key ends with its number.
        cures = json.load(open("untracked cures"))
        if any(number % 8 in rejected and key[:5] not in cures for number, key in zip(numbers, keys)):
            raise ValueError("not this one")
        return [None if number % 8 in filtered else value + 1 for value, number in zip(batch, numbers)]

    def from_text(batch):
        return [np.full((4, 2), len(text) % 3, np.float32) for text in batch]

    def weigh(batch, keys, by, lacking):
        return [None if int(key) % 8 == lacking else value * by for value, key in zip(batch, keys)]
"""
# What a run says when too much is lost at once, and what a user then does.
CURES = {
    "pass --force": "force",
    "Restore one of the two": "start again",
    "did not write": "start again",
    "already holds other files": "start again",
    "Upgrade it": "start again",  # A changed bit may be in the format's version.
}


class World:
    def __init__(self, folder, seed):
        self.rng, self.job, self.log = random.Random(seed), Job(folder), []
        self.numbers = itertools.count()
        self.steps, self.entries = {}, {"input": "raw", "max_rejects": "100%"}
        self.options, self.cured, self.is_damaged = {}, [], False
        self.clips, self.add_on = {}, None
        self.job.code(STEPS)
        self.offset.write_text("0")
        for _ in range(3):
            self.add_shard()
            self.add_step()

    @property
    def offset(self):
        return self.job.folder / "untracked offset"

    @property
    def shards(self):
        return sorted((self.job.folder / self.entries["input"]).glob("*.tar"))

    # Each action says what it did. One that must not make the next run encode anything adds "(free)".

    def add_step(self):
        steps = list(self.steps.items())
        position = self.rng.randint(0, len(steps))
        is_twin = steps and position == len(steps) and self.rng.random() < 0.5
        entry = self.rng.choice(steps)[1] if is_twin else self._new_step(dict(steps[:position]))
        steps.insert(position, (name := f"f{next(self.numbers)}", dict(entry)))
        self.steps = dict(steps)
        return f"add {name} at {position}: {entry}"

    def edit_step(self):
        name = self.rng.choice(list(self.steps))
        earlier = dict(itertools.takewhile(lambda pair: pair[0] != name, self.steps.items()))
        self.steps[name] = self._new_step(earlier, self.steps[name]["use"])
        return f"edit {name}: {self.steps[name]}"

    def rename_step(self):
        old, new = self.rng.choice(list(self.steps)), f"f{next(self.numbers)}"
        self.steps = json.loads(re.sub(rf"\b{old}(?=\b|_sum)", new, json.dumps(self.steps)))
        return f"rename {old} to {new} (free)"

    def reorder_steps(self):
        waiting, self.steps = list(self.steps.items()), {}
        while waiting:
            ready = [pair for pair in waiting if self.steps.keys() >= steps_read_by(pair[1])]
            waiting.remove(chosen := self.rng.choice(ready))
            self.steps[chosen[0]] = chosen[1]
        return f"reorder to {list(self.steps)}"

    def remove_step(self):
        name = self.rng.choice([name for name in self.steps if not self._is_read(name)])
        del self.steps[name]
        return f"remove {name}" + ("" if self.steps else f", {self.add_step()}")

    def change_keep(self):
        self.entries["keep"] = self.rng.choice([["*"], ["txt"], []])
        return f"keep {self.entries['keep']} (free)"

    def change_rename(self):
        rules = [("txt", "caption.txt"), ("f*.npy", "g*.npy"), ("clip.npy", "piece.npy")]
        self.entries["rename"] = dict(self.rng.sample(rules, self.rng.randrange(4)))
        return f"rename fields: {self.entries['rename']} (free)"

    def change_clips(self):
        length = self.rng.choice([None, 2, 3])
        self.clips = {"clip": {"use": "clips", "from": "long.npy", "length": length}} if length else {}
        return f"clips of length {length}"

    def change_join(self):
        self.add_on = self.rng.choice([None, {"by": self.rng.choice([1, 2]), "lacking": self.rng.choice(FILTERABLE)}])
        return f"join {self.add_on}"

    def reuse_in_new_output(self):
        if not self.is_damaged and self._is_complete() and not self.options:
            self.entries["reuse"] = self.job.out.rename(self.job.folder / f"old{next(self.numbers)}").name
        return f"reuse {self.entries.get('reuse')} in a new output (free)"

    def recaption(self):
        members = read_tar(path := self.rng.choice(self.shards))
        captions = {name: b"c" * self.rng.randrange(9) for name in members if name.endswith(".txt")}
        return self._write(path, members | captions)

    def mend_sample(self):
        members = read_tar(path := self.rng.choice(self.shards))
        name = self.rng.choice([name for name in members if name.endswith(".npy")])
        return self._write(path, members | {name: self._array(name)})

    def add_and_remove_samples(self):
        members = read_tar(path := self.rng.choice(self.shards))
        gone = self.rng.choice(list(members))[:5]
        return self._write(path, {it: members[it] for it in members if it[:5] != gone} | self._new_samples(2))

    def reshard(self):
        """Some of the new shards have the names of old ones."""
        paths = self.shards
        members = {name: data for path in paths for name, data in read_tar(path).items()}
        keys = sorted({name[:5] for name in members})
        self.rng.shuffle(keys)
        for path in paths:
            path.unlink()
        paths += [paths[0].with_name(f"s{next(self.numbers)}.tar") for _ in range(2)]
        paths = self.rng.sample(paths, min(len(keys), self.rng.choice([2, 3])))
        for number, path in enumerate(paths):
            self._write(
                path, {it: members[it] for key in keys[number :: len(paths)] for it in members if it[:5] == key}
            )
        return f"reshard to {[path.name for path in paths]} (free)"

    def add_shard(self):
        return self._fill(self.job.folder / self.entries["input"] / f"s{next(self.numbers)}.tar")

    def change_shard(self):
        return self._fill(self.rng.choice(self.shards))

    def remove_shard(self):
        (path := self.rng.choice(self.shards)).unlink()
        return f"remove {path.name}" + (" (free)" if self.shards else f", {self.add_shard()}")

    def rename_shard(self):
        path = self.rng.choice(self.shards)
        return f"rename {path.name} to {path.rename(path.with_name(f's{next(self.numbers)}.tar')).name} (free)"

    def move_input(self):
        old, self.entries["input"] = self.job.folder / self.entries["input"], f"raw{next(self.numbers)}"
        shutil.copytree(old, self.job.folder / self.entries["input"], copy_function=shutil.copy)
        return "copy the input to another folder (free)"

    def copy_output(self):
        if self.job.out.exists():
            old = self.job.out.rename(self.job.folder / f"old{next(self.numbers)}")
            shutil.copytree(old, self.job.out, copy_function=shutil.copy)
        return "replace the output with a copy of it (free)"

    def cure_rejected(self):
        self.cured += self.rng.sample(keys := sorted(self.keys()), len(keys) // 2)
        self.options["retry_rejected"] = True
        self.entries.pop("reuse", None)  # It has the old rejections.
        return "cure some rejected samples, and --retry-rejected"

    def force(self):
        self.offset.write_text(str(next(self.numbers)))
        self.options["force"] = True
        self.entries.pop("reuse", None)  # It has the old values.
        return "change what no fingerprint covers, and --force"

    def damage(self):
        paths = [path for path in sorted(self.job.out.rglob("*")) if path.is_dir() or path.stat().st_size]
        if not paths:
            return "nothing to damage"
        kinds = sorted({(path.parent, path.suffix, path.name.startswith("run")) for path in paths})
        kind = self.rng.choice(kinds)
        path = self.rng.choice([it for it in paths if (it.parent, it.suffix, it.name.startswith("run")) == kind])
        how = "lose" if path.is_dir() else self.rng.choice(["lose", "cut", "flip", "flip"])
        if how == "lose":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        else:
            data, status = bytearray(path.read_bytes()), path.stat()
            at = self.rng.randrange(len(data))
            data[at] ^= 1 << self.rng.randrange(8)
            path.write_bytes(data if how == "flip" else data[:at])
            self.job.touch(path)
            how += f" at {at}"
            if not self.is_damaged and self._is_complete() and self.rng.random() < 0.5:
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
                start(verify_and_repair, self.job.out)()
                how += ", keeping its time, and verify --repair"
        self.is_damaged, name = True, str(path.relative_to(self.job.out))
        is_free = "repair" not in how and any(
            word in name for word in ("run.json", "constants", "rejects", "index", "notes")
        )
        is_free |= "results" in name and not self.clips
        return f"{name}: {how}" + (" (free)" if is_free else "")

    def interrupt(self):
        count = self.rng.choice([1, 1, 2, 3])
        parts = [None] if count == 1 else [f"{n}/{count}" for n in self.rng.sample(range(count), count - 1)]
        moments = [self.rng.choice([None, *range(40)]) for _ in parts]
        waits = [self._start(part=part, killed_at=at) for part, at in zip(parts, moments, strict=True)]
        for result in [wait() for wait in waits]:
            assert not isinstance(result, WdsprocError) or self._cure_for(result), result
        if not self.is_damaged and self._is_complete():
            for entry in self.job.info()["shardlist"]:
                assert xxhash.xxh3_128_hexdigest((self.job.out / entry["url"]).read_bytes()) == entry["xxh3_128"]
        return f"run {parts}, killed at {moments}"

    def play_round(self):
        edits = [self.add_step, self.edit_step, self.rename_step, self.reorder_steps, self.remove_step]
        moves = [self.add_shard, self.change_shard, self.remove_shard, self.rename_shard, self.move_input]
        samples = [self.recaption, self.mend_sample, self.add_and_remove_samples, self.reshard, self.reshard]
        recipe = [self.change_keep, self.change_rename, self.change_clips, self.change_join]
        others = [self.copy_output, self.reuse_in_new_output, self.cure_rejected, self.force]
        actions = [*2 * edits, *moves, *2 * samples, *2 * recipe, *others, *[self.damage] * 16, *[self.interrupt] * 12]
        is_first, self.log = not self.log, [*self.log, "round"]
        n_actions = self.rng.choice([1, 1, 2, 3, 5])
        for action in self.rng.choices(actions, k=n_actions):
            self.log.append(action())
        # A kill loses only what was computed, and a free action computes nothing.
        is_free = not is_first and all("(free)" in line or "killed" in line for line in self.log[-n_actions:])
        n_encoded = self._finish()
        assert not (is_free and n_encoded), f"{n_encoded} samples were encoded again"
        self.options, self.is_damaged = {}, False

        shutil.rmtree(fresh := self.job.folder / "fresh", ignore_errors=True)
        assert self._start(output=fresh, force=True)().outputs[0].complete  # It takes nothing from `reuse`.
        ours, theirs = contents(self.job.out), contents(fresh)
        assert ours == theirs, [(name, ours.get(name), theirs.get(name)) for name in differences(ours, theirs)][:1]
        assert start(verify, self.job.out)().is_ok
        assert not list(self.job.out.rglob("*.tmp"))
        assert not self._start()().workers, "an idle run had work to do"

    def keys(self):
        return {f"{number:05d}" for number in range(8 * next(self.numbers))}

    def _finish(self):
        """Run alone, or in parts that start together or in turn. Gives the number of samples that were encoded."""
        count, is_together = self.rng.choice([1, 1, 2, 3]), self.rng.random() < 0.5
        parts = [None] if count == 1 else [f"{n}/{count}" for n in self.rng.sample(range(count), count)]
        self.log.append(f"finish with {parts}" + (", together" if is_together else ""))
        waits = (self._start(part=part) for part in parts)
        results = [wait() for wait in (list(waits) if is_together else waits)]
        for error in (result for result in results if isinstance(result, WdsprocError)):
            cure = self._cure_for(error)
            assert cure, error
            self.log.append(f"{error}: {cure}")
            self.options["force"] = True
            if cure == "start again":
                shutil.rmtree(self.job.out)
            self._finish()
            return 0
        models = [name for name, entry in self._all_steps().items() if entry["use"] != "filter"]
        if any(result.n_rejected for result in results):  # A rejected clip is cut again, to be kept among the rejects.
            models = [name for name in models if name != "clip"]
        return sum(result.encoded[name] for result in results for name in models)

    def _cure_for(self, error):
        return self.is_damaged and next((cure for words, cure in CURES.items() if words in str(error)), None)

    def _start(self, **options):
        (self.job.folder / "cures").write_text(json.dumps(self.cured))
        (self.job.folder / "cures").replace(self.job.folder / "untracked cures")
        recipe = {"output": "out", "steps": self._all_steps(), **self.entries}
        if self.add_on:
            recipe["join"] = self._make_add_on()
        options |= self.options
        return start(run_in, self.job.folder, recipe, prune=True, new_recipe=True, device="cpu", **options)

    def _all_steps(self):
        """The last one gives each sample a field. Steps that read `x` read the clips instead, if there are any."""
        text = json.dumps(self.steps | {"last": {"use": "steps.py:from_text", "from": ["txt"]}})
        return self.clips | json.loads(text.replace('"x.npy"', '"clip.npy"') if self.clips else text)

    def _make_add_on(self):
        """Its `x` hides the input's. Parts that start together share it, so it is made only once for each input."""
        stamps = [(str(path), path.stat().st_mtime_ns) for path in self.shards]
        folder = self.job.folder / f"add-on {xxhash.xxh3_64_hexdigest(json.dumps([stamps, self.add_on]).encode())}"
        if not folder.exists():
            step = {"use": "steps.py:weigh", "from": ["x.npy", "__key__"], **self.add_on}
            recipe = {"input": self.entries["input"], "output": folder, "keep": [], "steps": {"x": step}}
            assert start(run_in, self.job.folder, recipe, device="cpu")().outputs[0].complete
        return folder

    def _is_complete(self):
        try:
            return self.job.info()["complete"]
        except (OSError, ValueError, KeyError):
            return False

    def _is_read(self, name):
        return any(name in steps_read_by(entry) for entry in self.steps.values())

    def _new_step(self, earlier, use=None):
        use = use or self.rng.choice(
            [*2 * ["steps.py:Scale", "steps.py:sieve", "filter"], "steps.py:from_text", "actions"]
        )
        readable = ["x", *(name for name, entry in earlier.items() if entry["use"] not in ("actions", "filter"))]
        source = f"{self.rng.choice(readable)}.npy"
        if use == "actions":  # It has counts for each sample, which are kept in the notes.
            tokenizer = str(ROOT / "tests/data/format-1/tokenizer")
            return {"use": use, "from": ["z.npy"], "tokenizer": tokenizer, "max_tokens": self.rng.choice([40, 50])}
        if use == "filter":
            scales = [name for name, entry in earlier.items() if entry["use"].endswith("Scale")]
            value = self.rng.choice(["length(txt)", *(f"CAST({name}_sum AS DOUBLE)" for name in scales)])
            return {"use": use, "where": f"CAST(__key__[:5] AS INT) % 2 = 1 OR {value} > {self.rng.randrange(2, 9)}"}
        if use.endswith("from_text"):
            return {"use": use, "from": ["txt"], "dtype": self.rng.choice(["float32", "float64"])}
        if use.endswith("Scale"):
            return {"use": use, "from": [source], "factor": self.rng.choice([2, 3])}
        filtered, rejected = (self.rng.sample(numbers, self.rng.randrange(3)) for numbers in (FILTERABLE, REJECTABLE))
        return {"use": use, "from": [source, "__key__"], "filtered": filtered, "rejected": rejected}

    def _fill(self, path):
        return self._write(path, self._new_samples(self.rng.choice([1, 3, 5, 8])))

    def _new_samples(self, count):
        first, members = 8 * next(self.numbers), {}
        for number in sorted(self.rng.sample(range(first, first + 8), count)):
            members |= {name: self._array(name) for name in (f"{number:05d}.{it}.npy" for it in ("x", "z", "long"))}
            members[f"{number:05d}.txt"] = str(number).encode()
        return members

    def _array(self, name):
        n_rows = self.rng.randrange(1, 8) if "long" in name else 4
        return npy(np.random.default_rng(self.rng.randrange(1000)).random((n_rows, 2), np.float32))

    def _write(self, path, members):
        write_tar(path, members)
        os.utime(path, (now := next(self.numbers), now))  # Two quick writes may get the same time from the clock.
        return f"write {path.name}"


def steps_read_by(entry):
    return set(re.findall(r"\bf\d+", json.dumps([entry.get("from"), entry.get("where")])))


def run_in(folder, recipe, **options):
    from wdsproc import run

    os.chdir(folder)
    return run(recipe, **options)


def verify_and_repair(folder):
    verdict = verify(folder)
    if verdict.repairable or verdict.bookkeeping:
        mark_for_repair(verdict)


def contents(folder):
    """The visible files, the rejected samples, and the notes. A filtered sample may be counted for any filter."""
    found = {path.name: path.read_bytes() for path in [*folder.glob("*.tar"), *folder.glob(".wdsproc/rejects/*")]}
    found["info"] = json.loads((folder / "dataset_info.json").read_text())
    for step in found["info"]["steps"].values():
        if step["use"] == "filter":
            del step["counts"]
    for path in folder.glob(".wdsproc/notes/*"):
        notes = map(json.loads, path.read_bytes().splitlines())
        found[path.name] = [note["key"] if note["outcome"] == "filtered" else note for note in notes]
    return found


def differences(ours, theirs):
    return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


def main(first_seed, n_seeds, n_rounds):
    # Each fork would otherwise import these, and build pydantic's validators, for itself.
    for module in ("joblib", "scipy.fft", "tokenizers", "regex", "duckdb", "pyarrow"):
        importlib.import_module(module)
    assert overview(ROOT / "tests/data/format-1/out") and OutputFolder(ROOT / "tests/data/format-1/out").read_state()
    n_failed = 0
    for seed in range(first_seed, first_seed + n_seeds):
        with tempfile.TemporaryDirectory() as folder:
            world = World(Path(folder), seed)
            try:
                for _ in range(n_rounds):
                    world.play_round()
            except Exception:
                print(f"Seed {seed} failed after:", *world.log, world.steps, traceback.format_exc(), sep="\n  ")
                n_failed += 1
    print(f"{n_seeds - n_failed} of {n_seeds} seeds passed")
    return n_failed > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
