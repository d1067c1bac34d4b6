"""`nxd-generation generate --input`: checks a file's prompts, has them answered, and writes the results."""

import itertools
import os
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ..batch.job import run_tasks
from ..batch.lines import LineError
from ..batch.prompt_file import read_entries
from ..batch.records import ApiEntry, Entry
from ..batch.result_file import Results, check_unused, open_results
from ..batch.resume import Done, find_done
from ..batch.rows import PromptRow, Row, Task, digest_of
from ..batch.settings import read_pictures, read_settings
from ..requests.options import Options
from ..requests.prompts import Prompt
from .answering import Answerer
from .generation_flags import given_options
from .loading import open_source
from .terminal import needing_extra, one_line, say

REPORT_SECONDS = 30  # between two lines of progress, where there is no terminal for a bar


def answer_file(args: Namespace, max_slots: int) -> int:
    """Gives the number of rows that failed."""
    entries = read_entries(Path(args.input))
    first_entries = list(itertools.islice(entries, max_slots))
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
    output = Path(args.output) if args.output and is_first_rank else None
    if output is not None:
        check_unused(output, resumes=args.resume)
    answerer = Answerer(args, open_source(args), batch_size=_slots_for(first_entries, max_slots))
    rows = _RowReader(answerer).read(itertools.chain(first_entries, entries))

    with open_results(output, resumes=args.resume) as results:
        done = Done()
        if args.resume and output is not None:
            done = find_done(output, rows)
            results.keep(done.num_bytes)
            say(f"{done.num_rows} of {len(rows)} rows are done already.")
        # Under torchrun the other ranks would wait for this one.
        has_work = done.num_rows < len(rows) or "LOCAL_RANK" in os.environ
        num_failed = _answer(answerer, rows, done, results) if has_work else done.num_failed
    if num_failed:
        say(f"{num_failed} of {len(rows)} rows failed. The `error` of each one's result says why.")
    return num_failed


def _slots_for(first_entries: Sequence[Entry | ApiEntry], max_slots: int) -> int:
    """One for each prompt of a short file, unless a row's own settings may need more."""
    has_only_prompts = all(isinstance(entry, Entry) and entry.extras.keys() <= {"id"} for entry in first_entries)
    return len(first_entries) if has_only_prompts else max_slots


class _RowReader:
    def __init__(self, answerer: Answerer) -> None:
        args = answerer.args
        self._answerer = answerer
        self._flags_digest = digest_of([sorted(given_options(args).items()), args.system, args.raw])
        self._created = int(Path(args.input).stat().st_mtime)
        self._lines_of_ids: dict[str, int] = {}
        self._setting_keys: set[str] = set()

    def read(self, entries: Iterable[Entry | ApiEntry]) -> list[Row]:
        rows = []
        for entry in tqdm(entries, desc="Checking", unit=" rows", delay=2, disable=None, leave=False):
            try:
                rows.append(self._prompt_row(entry) if isinstance(entry, Entry) else self._openai_row(entry))
            except ValueError as error:
                raise LineError(self._answerer.args.input, entry.line, error) from None
        if self._setting_keys:
            say(f"These keys are read as the rows' own settings: {one_line(', '.join(sorted(self._setting_keys)))}.")
        return rows

    def _prompt_row(self, entry: Entry) -> Row:
        answerer = self._answerer
        if not isinstance(entry.prompt, str) and answerer.args.raw:
            raise ValueError("`messages` need the chat template, which --raw turns off. Leave out --raw.")
        settings = read_settings(entry.extras, answerer.requests.builder.adapters)
        self._setting_keys |= settings.keys
        return PromptRow(entry, settings, answerer.uses_template, self._encode, answerer.requests, self._flags_digest)

    def _encode(self, entry: Entry, options: Options, system: str | None) -> Prompt:
        pictures = read_pictures(entry.extras) if self._answerer.requests.builder.capabilities.max_images else []
        if isinstance(entry.prompt, str):
            return self._answerer.question(entry.prompt, pictures, options, system)
        if pictures:
            raise ValueError(
                f"`{pictures[0]['field']}` goes with a `prompt`. Put each picture in its message's `content`, or "
                "rename the key if it is only a label."
            )
        return self._answerer.encode_chat(entry.prompt, options, system)

    def _openai_row(self, entry: ApiEntry) -> Row:
        with needing_extra("server", "OpenAI's batch format"):
            from ..batch.openai_rows import OpenAiRow

        args = self._answerer.args
        if args.system is not None or args.raw:
            raise ValueError("A request in OpenAI's format is taken as it is. Leave out --system and --raw.")
        first = self._lines_of_ids.setdefault(entry.custom_id, entry.line)
        if first != entry.line:
            raise ValueError(f"Line {first} has the same `custom_id`. Give each row its own.")
        return OpenAiRow(entry, self._answerer.requests, self._flags_digest, args.model, self._created)


def _answer(answerer: Answerer, rows: Sequence[Row], done: Done, results: Results) -> int:
    client = answerer.open_client(warns=False)
    num_done, num_failed, _ = client.engine.runner.broadcast(done)
    reported = time.monotonic()

    def write(task: Task) -> None:
        nonlocal num_done, num_failed, reported
        results.write(*task.results())
        num_done += 1
        num_failed += any(request.error for request in task.requests)
        bar.update()
        if bar.disable and (time.monotonic() - reported > REPORT_SECONDS or num_done == len(rows)):
            reported = time.monotonic()
            say(f"{num_done} of {len(rows)} rows are done.")

    tasks = (row.task(client.requests) for row in rows[num_done:])
    try:
        with tqdm(desc="Rows", initial=num_done, total=len(rows), disable=None) as bar:
            run_tasks(client, tasks, write)
    except KeyboardInterrupt:
        if answerer.args.output:
            say(f"\n{num_done} of {len(rows)} rows are done. Run the same command with --resume to go on.")
        raise
    return num_failed
