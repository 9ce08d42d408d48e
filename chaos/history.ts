/** Times are milliseconds on the machine's monotonic clock. */
export type Entry =
  | Holding
  | { type: 'write'; key: string; value: number }
  | Effect
  | { type: 'ack'; id: number; at: number }
  | { type: 'confirmed'; run: string };

/** A span in which a holder had found, at both ends, that it still had its lock. */
export interface Holding {
  type: 'hold';
  key: string;
  /** How many holders it allows, with 0 for a reader. */
  permits: number;
  /** Missing for a lock that has no fences. */
  fence?: number;
  from: number;
  to: number;
}

/** A message took effect. Its run is `confirmed` once Redis has acknowledged the done record. */
export interface Effect {
  type: 'effect';
  id: number;
  run: string;
  claimedAt: number;
  at: number;
}

export interface FaultRecord {
  name: string;
  from: number;
  /** When all workers were making progress again. */
  to: number;
  losesData: boolean;
  resumed: boolean;
}

/** Numbers from 0 up to 1, the same for the same seed. */
export function seeded(seed: number): () => number {
  let state = seed;
  return () => {
    state = (state + 0x9e3779b9) | 0;
    let mixed = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
    mixed = Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35);
    return ((mixed ^ (mixed >>> 16)) >>> 0) / 2 ** 32;
  };
}

export function ofType<Type extends Entry['type']>(
  history: Entry[],
  type: Type,
): Extract<Entry, { type: Type }>[] {
  return history.filter((entry): entry is Extract<Entry, { type: Type }> => entry.type === type);
}
