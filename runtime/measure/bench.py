"""Runs a benchmark within a time budget: servers take turns, and every sample is returned as data."""

import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.memory import peak_memory
from dspark.runtime.measure.baseline import Stock
from dspark.runtime.measure.baseline_tuning import WARM_UP, Trial, choose_setting, clamp
from dspark.runtime.measure.peers import Peer, PeerRefusal
from dspark.runtime.measure.prompts import TEMPERATURES, Prompt, Question, questions
from dspark.runtime.measure.timing import Reply, filler_tokens, first_token, prompt_speed, timed_reply
from dspark.runtime.modelfile.footprint import embedding_bytes
from dspark.runtime.modelfile.parts import model_bytes
from dspark.runtime.progress import Reporter
from dspark.runtime.server import arguments
from dspark.runtime.server.client import Client, Disconnected
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.memory import memory_budget, memory_needed
from dspark.runtime.server.process import ServerProcess, run_server, stock_watchdog

# Shares of the time. Replies get the rest.
TRIAL_SHARE, START_SHARE, PROMPT_SHARE, RESTART_SHARE = 0.3, 0.08, 0.08, 0.1
GRACE = 0.25
REPEATS = 3
REPLY_TOKENS = (16, 128)
PROMPT_TOKENS = (32, 512)
SYSTEM_TOKENS = (256, 2000)
TEMPLATE_TOKENS = 64
"""Room for what a chat template adds."""
CHARACTERS_PER_TOKEN = 4
FULL_PASS = 7
"""Replies are cut so that this many prompts, one of each shipped kind, fit the time."""


@dataclass(frozen=True)
class Entry:
    launch: Launch
    stock: Stock | None = None
    peers: Sequence[Peer] = ()


@dataclass(eq=False)
class Runner:
    """One way to run a model, and its samples."""

    role: str
    """plain, draft, lookup or stock."""
    target: Path
    command: Sequence[str]
    start_seconds: list[float] = field(default_factory=list)
    prompt_speeds: list[float] = field(default_factory=list)
    replies: dict[int, Reply] = field(default_factory=dict)
    """By the question's number. The runners of a model have the same keys."""
    peak_memory: int = 0


@dataclass
class PeerRunner:
    """A peer's samples. Its failures cost only its own column."""

    peer: Peer
    replies: dict[int, Reply] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    is_lost: bool = False

    def ask(self, number: int, question: Question, tokens: int) -> None:
        if self.is_lost:
            return
        try:
            reply = self.peer.timed_reply(question, tokens)
        except DsparkError as error:
            self.is_lost = not isinstance(error, PeerRefusal)
            self.failures.append(error.cause + " It was not asked again." * self.is_lost)
            return
        if reply.is_timed:
            self.replies[number] = reply
        else:
            self.failures.append("The reply was too short to time, or came in one piece.")


@dataclass(frozen=True)
class Restart:
    prompt_tokens: int
    reused_tokens: int
    computed_seconds: float
    restarted_seconds: float
    restart_launch_seconds: float
    """The second server's own start, which is in neither of the others."""


@dataclass
class Measurement:
    entry: Entry
    runners: list[Runner]
    peers: list[PeerRunner] = field(default_factory=list)
    trial: Trial | None = None
    reply_tokens: int = 0
    prompt_tokens: int = 0
    restart: Restart | None = None
    notes: list[str] = field(default_factory=list)
    has_tools: bool = True

    def can_ask(self, prompt: Prompt) -> bool:
        return self.has_tools or not prompt.tools

    @property
    def default(self) -> Runner:
        """What chat and serve would run."""
        return [runner for runner in self.runners if runner.role != "stock"][-1]


@dataclass(frozen=True)
class Bench:
    prompts: Sequence[Prompt]
    reporter: Reporter
    reply_tokens: int | None = None
    system_tokens: int | None = None
    """For this and `reply_tokens`, None chooses a length that fits the time. Here, 0 leaves out the restart."""

    def run(self, entries: Sequence[Entry], seconds: float) -> list[Measurement]:
        """Models take turns too if they fit in memory together, and else follow one another."""
        if len(entries) == 1 or sum(map(_memory_needed, entries)) < memory_budget():
            return self._run_together(entries, seconds)
        self.reporter.note("The models do not fit in memory together, so they are measured one after another.")
        return [self._run_together([entry], seconds / len(entries))[0] for entry in entries]

    def _run_together(self, entries: Sequence[Entry], seconds: float) -> list[Measurement]:
        for entry in entries:
            _read_into_page_cache(entry)
        began, each = time.monotonic(), seconds / len(entries)
        found = [self._enter(entry, TRIAL_SHARE * each) for entry in entries]
        runners = [runner for measurement in found for runner in measurement.runners]
        context = min(entry.launch.context for entry in entries)
        restarts = self.system_tokens != 0

        with _started(runners, START_SHARE * seconds) as servers:
            clients = {runner: server.client for runner, server in servers.items()}
            for measurement in found:
                self._check_tools(measurement, clients[measurement.default])
            warm = [timed_reply(client, WARM_UP, REPLY_TOKENS[0], ignore_eos=True) for client in clients.values()]
            prompt_tokens = _time_prompts(clients, warm, context, PROMPT_SHARE * seconds)
            warm += [peer.timed_reply(WARM_UP, REPLY_TOKENS[0]) for entry in entries for peer in entry.peers]
            deadline = began + seconds * (1 - RESTART_SHARE * restarts)
            reply_tokens = self.reply_tokens or _fitting_reply(runners, warm, self.prompts, deadline - time.monotonic())
            self._race(found, clients, reply_tokens, deadline)
            for measurement in found:
                measurement.reply_tokens, measurement.prompt_tokens = reply_tokens, prompt_tokens
                for runner in measurement.runners:
                    runner.peak_memory = peak_memory(servers[runner].process.pid)
                    if any("without the draft" in line for line in servers[runner].log_lines()):
                        measurement.notes.append(f"The draft failed, so '{runner.role}' ran without it.")
        for measurement in found if restarts else ():
            measurement.restart = self._time_restart(measurement, RESTART_SHARE * each)
        return found

    def _enter(self, entry: Entry, trial_seconds: float) -> Measurement:
        launch = replace(entry.launch, prompt_cache=None)
        plain = replace(launch, draft=None, lookup=False, extra=tuple(arguments.without_drafting(launch.extra)))
        found = Measurement(entry, [Runner("plain", launch.target, server_command(plain))])
        found.peers = [PeerRunner(peer) for peer in entry.peers]
        if launch.draft or launch.lookup:
            role = "draft" if launch.draft else "lookup"
            found.runners.append(Runner(role, launch.target, server_command(launch)))
        if entry.stock:
            stock_watchdog()  # now, so that its start does not count in stock's
            found.trial = choose_setting(entry.stock, self.prompts, trial_seconds, self.reporter)
            found.runners.append(Runner("stock", entry.stock.target, entry.stock.command(found.trial.best)))
            found.notes += found.trial.failures
        return found

    def _check_tools(self, measurement: Measurement, client: Client) -> None:
        measurement.has_tools = client.has_tools()
        skipped = sum(not measurement.can_ask(prompt) for prompt in self.prompts)
        if skipped == len(self.prompts):
            raise DsparkError(
                f"Every prompt has tools, and the chat template of {measurement.entry.launch.name} has none.",
                "Name another model, or other prompts.",
            )
        if skipped:
            measurement.notes.append(
                f"Its chat template has no tools, so the prompts with tools were skipped ({skipped})."
            )

    def _race(
        self, found: Sequence[Measurement], clients: Mapping[Runner, Client], tokens: int, deadline: float
    ) -> None:
        asked, began = questions(self.prompts), time.monotonic()
        skipped: list[list[str]] = [[] for _ in found]
        with self.reporter.task("Timing replies", 1000) as update:
            for number, question in enumerate(asked):
                now = time.monotonic()
                has_enough = all(len(each.runners[0].replies) >= len(TEMPERATURES) for each in found)
                # A prompt that is begun is asked at every temperature, and one of each kind is worth a little more time.
                grace = GRACE * (deadline - began) if number < FULL_PASS * len(TEMPERATURES) else 0
                is_late = number and now + len(TEMPERATURES) * (now - began) / number / 2 > deadline + grace
                if question.temperature == TEMPERATURES[0] and has_enough and is_late:
                    break
                for measurement, reasons in zip(found, skipped, strict=True):
                    if measurement.can_ask(question.prompt):
                        reasons += _take_turns(measurement.runners, clients, number, question, tokens)
                    for peer in measurement.peers if number in measurement.default.replies else ():
                        peer.ask(number, question, tokens)
                spent = (time.monotonic() - began) / max(deadline - began, 1)
                update(int(1000 * min(1, max(spent, (number + 1) / len(asked)))))

        for measurement, reasons in zip(found, skipped, strict=True):
            if not measurement.runners[0].replies:
                raise DsparkError(
                    f"No reply of {measurement.entry.launch.name} could be timed. {reasons[0]}",
                    "Use prompts that fit --ctx and ask for longer replies, or add: -- --ignore-eos",
                )
            if reasons:
                measurement.notes.append(f"{len(reasons)} of the requests were left out. The first: {reasons[0]}")
            measurement.notes += [
                f"{len(each.failures)} of the requests to {each.peer.name} were left out. The last: {each.failures[-1]}"
                for each in measurement.peers
                if each.failures
            ]

    def _time_restart(self, measurement: Measurement, seconds: float) -> Restart | None:
        """A long system prompt, then the same with another question on a new server."""
        launch = measurement.entry.launch
        fitting = clamp(0.7 * seconds * statistics.median(measurement.default.prompt_speeds), SYSTEM_TOKENS)
        tokens = min(self.system_tokens or fitting, launch.context - TEMPLATE_TOKENS)
        self.reporter.note(f"Timing a system prompt of {tokens} tokens, before and after a restart...")
        try:
            with tempfile.TemporaryDirectory(dir=paths.home(), prefix="bench-") as folder:
                command = server_command(replace(launch, prompt_cache=Path(folder)))
                with run_server(command) as server:
                    text = server.client.call("/detokenize", {"tokens": filler_tokens(server.client, max(tokens, 1))})
                    system = {"role": "system", "content": text["content"]}
                    computed, _ = first_token(server.client, [system, {"role": "user", "content": "Hello."}])
                began = time.perf_counter()
                with run_server(command) as server:
                    launched = time.perf_counter() - began
                    restarted, timings = first_token(server.client, [system, {"role": "user", "content": "Go on."}])
        except DsparkError as error:  # such as a template without a system role; the other figures still stand
            measurement.notes.append(f"The restart was not measured. {error.cause}")
            return None
        return Restart(timings["cache_n"] + timings["prompt_n"], timings["cache_n"], computed, restarted, launched)


def _files(entry: Entry) -> list[Path]:
    stock = (entry.stock.target, entry.stock.draft) if entry.stock else ()
    return [path for path in (entry.launch.target, entry.launch.draft, *stock) if path]


def _memory_needed(entry: Entry) -> int:
    """Our two servers map the same weights, unless a GPU holds them. Stock keeps a repacked copy of its own."""
    shared = 0 if entry.launch.gpu else model_bytes(entry.launch.target) - embedding_bytes(entry.launch.target)
    ours = 2 * memory_needed(entry.launch) - shared
    return ours + (ours if entry.stock else 0)


def _read_into_page_cache(entry: Entry) -> None:
    """Reads the model files once, so that every server starts from a warm page cache."""
    buffer = bytearray(1 << 20)
    for path in _files(entry):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _repeats(seconds: float) -> Iterator[None]:
    """Yields once, and again for as long as one more repeat would end within `seconds`."""
    began = time.monotonic()
    for done in range(1, REPEATS + 1):
        yield
        if (time.monotonic() - began) * (done + 1) / done > seconds:
            return


@contextmanager
def _started(runners: Sequence[Runner], seconds: float) -> Iterator[dict[Runner, ServerProcess]]:
    """Times each launch up to a first token, one at a time, and leaves the last servers running."""
    with ExitStack() as stack:
        for _ in _repeats(seconds):
            stack.close()
            servers = {}
            for runner in runners:
                launched = time.perf_counter()
                servers[runner] = stack.enter_context(run_server(runner.command, is_stock=runner.role == "stock"))
                first_token(servers[runner].client, [{"role": "user", "content": "Hi"}])
                runner.start_seconds.append(time.perf_counter() - launched)
        yield servers


def _time_prompts(clients: Mapping[Runner, Client], warm: Sequence[Reply], context: int, seconds: float) -> int:
    seconds_per_token = sum(reply.wait / max(1, reply.prompt_tokens) for reply in warm)
    tokens = min(context // 2, 2 ** int(math.log2(clamp(seconds / seconds_per_token, PROMPT_TOKENS))))
    for _ in _repeats(seconds):
        for runner, client in clients.items():
            runner.prompt_speeds.append(prompt_speed(client, tokens))
    return tokens


def _fitting_reply(runners: Sequence[Runner], warm: Sequence[Reply], prompts: Sequence[Prompt], seconds: float) -> int:
    """The longest replies with which every kind of prompt still gets its turn."""
    characters = statistics.mean(len(json.dumps([each.messages, each.tools], ensure_ascii=False)) for each in prompts)
    prompt_tokens = TEMPLATE_TOKENS / 2 + characters / CHARACTERS_PER_TOKEN
    reading = sum(prompt_tokens / statistics.median(runner.prompt_speeds) for runner in runners)
    seconds_per_token = sum(1 / reply.speed for reply in warm if reply.is_timed)
    writing = seconds / FULL_PASS / len(TEMPERATURES) - reading
    return clamp(0.9 * writing / seconds_per_token, REPLY_TOKENS) if seconds_per_token else REPLY_TOKENS[0]


def _take_turns(
    runners: Sequence[Runner], clients: Mapping[Runner, Client], number: int, question: Question, tokens: int
) -> list[str]:
    """Records a reply for every runner, or for none and returns why. Who goes first changes with each prompt."""
    first = number // len(TEMPERATURES) % len(runners)
    ordered = [*runners[first:], *runners[:first]]
    try:
        replies = [timed_reply(clients[runner], question, tokens) for runner in ordered]
    except Disconnected:
        raise
    except DsparkError as error:
        return [error.cause]
    if not all(reply.is_timed for reply in replies):
        return ["The reply was too short to time."]
    for runner, reply in zip(ordered, replies, strict=True):
        runner.replies[number] = reply
    return []
