import { AsyncLocalStorage } from 'node:async_hooks';
import type { LockLostError } from '../errors.js';
import type { Lease } from './lease.js';

/** A held lock. `await using` releases it at the end of the block. */
export interface Lock extends AsyncDisposable {
  /** The key as it was given; with several keys, the first. */
  readonly key: string;
  /** Grows with each grant of the key, so that a database can refuse writes with an older one. */
  readonly fence: number;
  /** The fence of each key, by the key as it was given. */
  readonly fences: Readonly<Record<string, number>>;
  /** Aborts, with a `LockLostError`, when the lock is lost. */
  readonly signal: AbortSignal;
  /** Frees the lock. Rejects with `LockLostError` if it was lost; a second call does nothing. */
  release(): Promise<void>;
}

export const innermostHold = new AsyncLocalStorage<Hold | undefined>();

/**
 * The innermost lock around the running code, inside a decorated method, `withLock` or `processOnce`.
 *
 * @example
 * await this.db.save(order, { fence: currentLock()?.fence });
 */
export function currentLock(): Lock | undefined {
  let hold = innermostHold.getStore();
  while (hold?.ended) hold = hold.parent;
  return hold;
}

/** The leases of one call, as its `Lock`. */
export class Hold implements Lock {
  ended = false;
  readonly parent: Hold | undefined;
  readonly #names: string[];
  /** One for each name; names that mean the same key share one. */
  readonly #leases: Lease[];
  #controller: AbortController | undefined;
  #watcher: (() => void) | undefined;

  constructor(names: string[], leases: Lease[]) {
    this.#names = names;
    this.#leases = leases;
    // Skipping the ended ones keeps a loop that reschedules itself from growing a chain.
    this.parent = currentLock() as Hold | undefined;
  }

  get key(): string {
    return this.#names[0] as string;
  }

  get fence(): number {
    return (this.#leases[0] as Lease).root.fence;
  }

  get fences(): Record<string, number> {
    return Object.fromEntries(
      this.#leases.map((lease, index) => [this.#names[index], lease.root.fence]),
    );
  }

  get signal(): AbortSignal {
    const controller = (this.#controller ??= new AbortController());
    const check = (): void => {
      const loss = this.loss(performance.now());
      if (loss) controller.abort(loss);
    };
    if (!this.#watcher && !this.ended) {
      this.#watcher = check;
      for (const lease of this.#leases) lease.watch(check);
    }
    check();
    return controller.signal;
  }

  find(matches: (lease: Lease) => boolean): Lease | undefined {
    return this.ended ? undefined : this.#leases.find(matches);
  }

  loss(now: number): LockLostError | undefined {
    for (const lease of this.#leases) {
      const loss = lease.loss(now);
      if (loss) return loss;
    }
    return undefined;
  }

  async release(): Promise<void> {
    if (this.ended) return;
    const now = performance.now();
    await this.end(now);
    const loss = this.loss(now);
    if (loss) throw loss;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  /** Never rejects. Afterwards `loss(now)` tells whether the keys were held to the end. */
  end(now: number): Promise<unknown> | undefined {
    if (this.ended) return undefined;
    this.ended = true;
    const watcher = this.#watcher;
    const release = (lease: Lease): Promise<unknown> | undefined => {
      const lost = lease.loss(now) !== undefined;
      if (watcher) lease.unwatch(watcher);
      const { events } = lease.line.site;
      if (events.observed) {
        const { name: key, terms, startedAt } = lease;
        events.emit({ type: 'released', key, label: terms.label, held: now - startedAt, lost });
      }
      return lease.release(now);
    };
    const leases = this.#leases;
    if (leases.length === 1) return release(leases[0] as Lease);
    return Promise.all([...new Set(leases)].map(async (lease) => release(lease)));
  }
}
