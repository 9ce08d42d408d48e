import { decode, Encoder, type Flatten } from './codec.js';

export const MAX_RESULT_BYTES = 1 << 20;
/** What other languages' clients write, and what this module writes when it has nothing to add. */
const BARE = 'processed';
const HEADER = 'done:1:';

/** Marks a run that succeeded with a result that cannot be kept. */
export const UNKEPT = Symbol('unkept');

/** A done record. docs/architecture.md describes its stored form. */
export interface DoneRecord {
  /** A hash of who caused the run, if its result is theirs alone. */
  owner?: string;
  /** A hash of the request, if the id may not come with another. */
  request?: string;
  /** The result: a returned value, an Observable's values, or an HTTP response. */
  kind?: 'value' | 'values' | 'response' | 'unkept';
  result?: unknown;
}

export function writeRecord(record: DoneRecord, flatten: Flatten): string {
  const { owner, request, kind, result } = record;
  const empty = kind === undefined || (kind === 'value' && result === undefined);
  if (empty) return request ? HEADER + JSON.stringify({ owner, request }) : BARE;
  if (result !== UNKEPT) {
    try {
      const encoder = new Encoder(flatten);
      const json = JSON.stringify(encoder.encode(result));
      if (Buffer.byteLength(json) - encoder.padding <= MAX_RESULT_BYTES) {
        return `${HEADER}${JSON.stringify({ owner, request, kind }).slice(0, -1)},"result":${json}}`;
      }
    } catch {
      // The work is done all the same.
    }
  }
  return HEADER + JSON.stringify({ owner, request, kind: 'unkept' });
}

/** Returns `undefined` for a value that is no record. */
export function readRecord(text: string): DoneRecord | undefined {
  if (text === BARE) return {};
  if (!text.startsWith(HEADER)) return /^done:\d+:/.test(text) ? { kind: 'unkept' } : undefined;
  try {
    const record = JSON.parse(text.slice(HEADER.length)) as DoneRecord;
    if (text.includes('{"$":')) record.result = decode(record.result);
    return record;
  } catch {
    return { kind: 'unkept' };
  }
}
