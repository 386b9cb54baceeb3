// dspark's additions to the chat app. This file is copied to src/lib/, and the patches beside it call it.

import { isLikelyTextFile } from '#lib/utils/text-files.ts';
import { toast } from 'svelte-sonner';

const REFUSAL_MS = 20_000;
const ENDING = 'dspark-ending';

/** The fields of a streamed chunk that say why a reply ended. */
interface Ending {
	choices?: { finish_reason?: string | null }[];
	error?: { message?: string };
	stopped?: string;
	truncated?: boolean;
}

function whyCut(chunk: Ending): string | undefined {
	if (chunk.error) return `The reply failed: ${chunk.error.message}`;

	if (chunk.choices?.[0]?.finish_reason !== 'length') return undefined;

	if (chunk.stopped === 'repetition') return 'The reply was stopped, because it repeated itself.';

	return chunk.truncated
		? 'The reply was cut off, because the context is full. Start a new chat, or serve with a larger --ctx.'
		: 'The reply was cut off at the limit on its tokens.';
}

/** The notice stays until it is closed or the next reply starts, as the reader may be away. */
export function announceCutReply(chunk: Ending): void {
	const reason = whyCut(chunk);

	if (reason) toast.warning(reason, { duration: Infinity, id: ENDING });
}

export function dismissCutNotice(): void {
	toast.dismiss(ENDING);
}

export function refuseFile(file: File, error: unknown): void {
	const reason = error instanceof Error ? error.message : String(error);

	toast.error(`${file.name} was not attached. ${reason}`, { duration: REFUSAL_MS });
}

export function requirePdfText(text: string): void {
	if (!text.trim()) throw new Error('It holds no text, so it may be a scan. Run OCR on it first.');
}

/** `text` is the file as the browser decoded it, with U+FFFD in place of any bytes that it could not. */
export async function requirePlainText(file: File, text: string): Promise<void> {
	if (!isLikelyTextFile(text)) throw new Error('It is neither text nor a PDF file.');

	if (!text.includes('\uFFFD')) return;

	try {
		new TextDecoder('utf-8', { fatal: true }).decode(await file.arrayBuffer());
	} catch {
		throw new Error('It is not text in UTF-8 or UTF-16. Save it as UTF-8.');
	}
}
