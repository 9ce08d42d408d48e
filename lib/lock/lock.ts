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
  readonly leases: Lease[];
  readonly #byName: Map<string, Lease> | undefined;
  #controller: AbortController | undefined;
  #watcher: (() => void) | undefined;

  constructor(leases: Lease[], byName?: Map<string, Lease>) {
    this.leases = leases;
    this.#byName = byName;
    // Skipping the ended ones keeps a loop that reschedules itself from growing a chain.
    this.parent = currentLock() as Hold | undefined;
  }

  get key(): string {
    return this.#byName?.keys().next().value ?? (this.leases[0] as Lease).name;
  }

  get fence(): number {
    return (this.leases[0] as Lease).root.fence;
  }

  get fences(): Record<string, number> {
    if (!this.#byName) return { [this.key]: this.fence };
    return Object.fromEntries(this.#byName.entries().map(([name, { root }]) => [name, root.fence]));
  }

  get signal(): AbortSignal {
    const controller = (this.#controller ??= new AbortController());
    const check = (): void => {
      const loss = this.loss(performance.now());
      if (loss) controller.abort(loss);
    };
    if (!this.#watcher && !this.ended) {
      this.#watcher = check;
      for (const lease of this.leases) lease.watch(check);
    }
    check();
    return controller.signal;
  }

  find(matches: (lease: Lease) => boolean): Lease | undefined {
    return this.ended ? undefined : this.leases.find(matches);
  }

  loss(now: number): LockLostError | undefined {
    for (const lease of this.leases) {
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
    const { leases } = this;
    if (leases.length === 1) return this.#release(leases[0] as Lease, now);
    return Promise.all(leases.flatMap((lease) => this.#release(lease, now) ?? []));
  }

  #release(lease: Lease, now: number): Promise<unknown> | undefined {
    const lost = lease.loss(now) !== undefined;
    if (this.#watcher) lease.unwatch(this.#watcher);
    const { events } = lease.line.site;
    if (events.observed) {
      const { name: key, terms, startedAt } = lease;
      events.emit({ type: 'released', key, label: terms.label, held: now - startedAt, lost });
    }
    return lease.release(now);
  }
}
