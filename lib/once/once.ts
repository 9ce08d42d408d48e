import { AlreadyProcessedError, LockUsageError, PayloadMismatchError, quote } from '../errors.js';
import type { Lease } from '../lock/lease.js';
import { type Hold, innermostHold } from '../lock/lock.js';
import type { Locker } from '../lock/locker.js';
import { longestWait, type Terms } from '../lock/terms.js';
import type { Parting } from '../store/store.js';
import type { Flatten } from './codec.js';
import { type DoneRecord, readRecord, writeRecord } from './record.js';

export interface OnceTerms {
  claim: Terms;
  retention: number;
  keepResult: boolean;
  onDuplicate: ((first: unknown, ...args: unknown[]) => unknown) | undefined;
}

/** Who delivers an id, and with which request: see `DoneRecord`. */
export type Sender = Pick<DoneRecord, 'owner' | 'request'> & {
  /** The request's body could not be read, so it cannot be shown to be the same. */
  unverified?: boolean;
  /** It can take an HTTP response. */
  http?: boolean;
};

/** How a run ended. One that failed without throwing frees its id too. */
export type Run = Pick<DoneRecord, 'kind' | 'result'> & { failed?: boolean };

export interface OnceOutcome extends Run {
  duplicate: boolean;
}

/** Claim, run, then record. */
export class Once {
  readonly #locker: Locker;
  readonly #flatten: Flatten;

  constructor(locker: Locker, flatten: Flatten) {
    this.#locker = locker;
    this.#flatten = flatten;
  }

  /** With `onDuplicate` in the terms, a result that cannot be given is no error: it is left out. */
  async run(
    key: string,
    terms: OnceTerms,
    sender: Sender,
    work: (claim: Hold) => Promise<Run>,
  ): Promise<OnceOutcome> {
    const locker = this.#locker;
    const { events } = locker;
    const { claim, retention, keepResult } = terms;
    const { label } = claim;
    const since = performance.now();
    let hold: Hold;
    let lease: Lease;
    try {
      const deadline = since + longestWait(claim);
      const found = await locker.request({ name: key, key, terms: claim, since, deadline });
      if (typeof found === 'string') return this.#duplicate(key, found, terms, sender, since);
      lease = found as Lease;
      hold = locker.hold(lease, since) as Hold;
    } catch (error) {
      throw locker.reported(error, claim, since);
    }

    // The claim lasts until its record is written, even if the work releases its `Lock`.
    lease.retain();
    let run: Run;
    let parting: Parting | undefined;
    let now: number;
    try {
      run = await innermostHold.run(hold, work, hold);
      const { owner, request } = sender;
      const record = {
        owner,
        request,
        kind: keepResult ? run.kind : undefined,
        result: run.result,
      };
      if (!run.failed) parting = { record: writeRecord(record, this.#flatten), keepFor: retention };
    } finally {
      now = performance.now();
      void hold.end(now);
      // A lost claim writes no record: the work may have seen its signal and stopped half-way.
      await lease.release(now, parting);
    }
    const loss = lease.loss(now);
    if (loss) throw loss;
    if (parting && events.observed) {
      events.emit({ type: 'processed', key, label, held: now - lease.startedAt });
    }
    return { duplicate: false, kind: run.kind, result: run.result };
  }

  #duplicate(
    key: string,
    text: string,
    terms: OnceTerms,
    sender: Sender,
    since: number,
  ): OnceOutcome {
    const { label } = terms.claim;
    const record = readRecord(text);
    if (!record) {
      throw new LockUsageError(
        `${label}: ${quote(key)} holds a value that is not a done record. Something else uses ` +
          `this key: choose another "scope" or "prefix".`,
      );
    }
    if (record.request && sender.request && record.request !== sender.request) {
      throw new PayloadMismatchError();
    }
    const { events } = this.#locker;
    if (events.observed) {
      events.emit({ type: 'duplicate', key, label, waited: performance.now() - since });
    }
    if (!terms.keepResult || record.kind === undefined) return { duplicate: true };
    const withheld = whyWithheld(record, sender);
    if (!withheld) return { duplicate: true, kind: record.kind, result: record.result };
    if (terms.onDuplicate) return { duplicate: true };
    throw new AlreadyProcessedError(key, withheld);
  }
}

function whyWithheld(record: DoneRecord, sender: Sender): string | undefined {
  if (record.kind === 'unkept') return 'its result could not be kept';
  if (record.owner !== undefined && record.owner !== sender.owner) {
    return 'its result belongs to another caller';
  }
  if (record.kind === 'response' && !sender.http) return 'its result is an HTTP response';
  return sender.unverified ? 'its request cannot be compared with the first' : undefined;
}
