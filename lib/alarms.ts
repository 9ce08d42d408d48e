import { AsyncLocalStorage } from 'node:async_hooks';

const LONGEST_TIMER = 2 ** 31 - 1;

/** Something to be done at a time on the monotonic clock. `at` and `slot` belong to `Alarms`. */
export interface Alarm {
  at: number;
  slot: number;
  ring(now: number): void;
}

/** Any number of alarms on one timer, kept in a binary heap. */
export class Alarms {
  readonly #heap: Alarm[] = [];
  readonly #keepsProcessAlive: boolean;
  // A timer inherits the async context that sets it, which must not be some caller's lock.
  readonly #outsideCalls = AsyncLocalStorage.snapshot();
  #timer: NodeJS.Timeout | undefined;
  /** When the timer fires; -Infinity while no timer may be set. */
  #timerAt = Infinity;

  constructor(keepsProcessAlive: boolean) {
    this.#keepsProcessAlive = keepsProcessAlive;
  }

  all(): Alarm[] {
    return [...this.#heap];
  }

  set(alarm: Alarm, at: number): void {
    alarm.at = at;
    if (alarm.slot < 0) {
      alarm.slot = this.#heap.push(alarm) - 1;
      if (alarm.slot === 0 && this.#keepsProcessAlive) this.#timer?.ref();
    }
    this.#sift(alarm);
    if (at < this.#timerAt) this.#arm(at);
  }

  clear(alarm: Alarm): void {
    if (alarm.slot < 0) return;
    const last = this.#heap.pop() as Alarm;
    if (last !== alarm) {
      last.slot = alarm.slot;
      this.#sift(last);
    }
    alarm.slot = -1;
    // The timer stays, since the next alarm is likely to be later and can use it.
    if (this.#heap.length === 0) this.#timer?.unref();
  }

  /** No alarm rings after this, whenever it is set. */
  stop(): void {
    for (const alarm of this.#heap.splice(0)) alarm.slot = -1;
    clearTimeout(this.#timer);
    this.#timerAt = -Infinity;
  }

  #arm(at: number): void {
    clearTimeout(this.#timer);
    this.#timerAt = at;
    const delay = Math.min(Math.max(1, Math.ceil(at - performance.now())), LONGEST_TIMER);
    this.#timer = this.#outsideCalls(() => setTimeout(() => this.#ringDue(), delay));
    if (!this.#keepsProcessAlive) this.#timer.unref();
  }

  #ringDue(): void {
    const now = performance.now();
    this.#timerAt = -Infinity;
    let next: Alarm | undefined;
    while ((next = this.#heap[0]) && next.at <= now) {
      this.clear(next);
      next.ring(now);
    }
    this.#timerAt = Infinity;
    if (next) this.#arm(next.at);
  }

  #sift(alarm: Alarm): void {
    const heap = this.#heap;
    let slot = alarm.slot;
    for (;;) {
      let other = slot > 0 ? heap[(slot - 1) >> 1] : undefined;
      if (!other || other.at <= alarm.at) {
        const left = heap[2 * slot + 1];
        const right = heap[2 * slot + 2];
        other = left && right && right.at < left.at ? right : left;
        if (!other || other.at >= alarm.at) break;
      }
      const vacated = other.slot;
      heap[slot] = other;
      other.slot = slot;
      slot = vacated;
    }
    heap[slot] = alarm;
    alarm.slot = slot;
  }
}
