"""What chat says about a finished reply: its speed, and why it is short."""

from dspark.runtime.server.client import Summary


def speed(summary: Summary) -> str:
    rounds = f", {summary.tokens_per_round:.2f} tokens per round" if summary.drafted else ""
    if summary.tokens == 1:
        return "1 token"  # it comes with the prompt, so there is no speed to give
    return f"{summary.tokens} tokens, {summary.tokens_per_second:.1f} tokens/s{rounds}"


def acceptance(summary: Summary) -> str:
    return f"{summary.accepted} of {summary.drafted} draft tokens accepted"


def why_short(summary: Summary, max_tokens: int | None, has_thought: bool, has_answer: bool) -> list[str]:
    """Empty for a reply that ended normally."""
    notes = ["The thinking reached its budget, and was cut short."] if summary.thinking_cut else []
    unanswered = ", before its thinking was done" if has_thought and not has_answer else ""
    if summary.stopped == "repetition":
        notes.append(f"The reply was stopped because it kept repeating itself{unanswered}.")
    elif summary.finish_reason == "length":
        limit = "--max-tokens" if summary.tokens == max_tokens else "the end of the context (--ctx)"
        notes.append(f"The reply stopped at {limit}{unanswered}.")
    elif not has_answer and not summary.calls:
        notes.append(f"The model ended its reply{' after thinking,' * has_thought} without an answer.")
    return notes
