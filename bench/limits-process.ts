import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { LockService, RedisLockModule } from 'nestjs-redis-lock';
import { serve } from '../tools/processes.js';
import { startApp, TTL } from './contestants.js';

let locks: LockService;
let line: Promise<unknown>;

const nothing = async (): Promise<void> => {};

async function heap(): Promise<number> {
  await sleep(50);
  (globalThis.gc as () => void)();
  return process.memoryUsage().heapUsed;
}

async function timed(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** Runs `count` calls, `callers` at a time. */
function pool(
  callers: number,
  count: number,
  call: (index: number) => Promise<unknown>,
): Promise<number> {
  let next = 0;
  const loop = async (): Promise<void> => {
    while (next < count) await call(next++);
  };
  return timed(() => Promise.all(Array.from({ length: callers }, loop)));
}

const api = {
  async start(redis: string): Promise<void> {
    locks = (await startApp([RedisLockModule.forRoot({ redis, name: 'bench' })])).get(LockService);
    await pool(16, 2000, (index) => locks.withLock(`warm:${index % 8}`, nothing));
  },

  /** Milliseconds a call. */
  async serial(kind: 'lock' | 'once', count: number): Promise<number> {
    const call = (index: number): Promise<unknown> =>
      kind === 'lock' ? locks.withLock('serial', nothing) : locks.processOnce(index, async () => 1);
    return (await pool(1, count, call)) / count;
  },

  /** Runs `count` messages and their duplicates, beside a lock with a lease of one second. */
  async results(bytes: number, count: number): Promise<{ first: number; replay: number }> {
    const result = { text: randomBytes(bytes / 2).toString('hex') };
    const call = async (index: number): Promise<void> => {
      const { value } = await locks.processOnce(`${bytes}-${index}`, () => result);
      if (value.text.length !== bytes) throw new Error('A result came back changed.');
    };
    const both = async (): Promise<{ first: number; replay: number }> => ({
      first: (1000 * count) / (await pool(64, count, call)),
      replay: (1000 * count) / (await pool(64, count, call)),
    });
    return locks.withLock('beside', both, { ttl: 1000 });
  },

  /** Holds the locks for longer than a lease. */
  async hold(count: number): Promise<{ ms: number; bytes: number; lost: number }> {
    const [before, start] = [await heap(), performance.now()];
    const held = await Promise.all(
      Array.from({ length: count }, (_, index) => locks.acquire(`held:${index}`)),
    );
    const [ms, bytes] = [performance.now() - start, (await heap()) - before];
    await sleep(TTL * 1.2);
    const ends = await Promise.allSettled(held.map((lock) => lock.release()));
    return { ms, bytes, lost: ends.filter(({ status }) => status === 'rejected').length };
  },

  /** Returns the heap that the waiters take. */
  async queue(count: number): Promise<number> {
    const before = await heap();
    line = Promise.all(
      Array.from({ length: count }, () => locks.withLock('gate', nothing, { wait: Infinity })),
    );
    return (await heap()) - before;
  },
  drain: (): Promise<number> => timed(() => line),

  /** Returns how much the heap grew. */
  async churn(count: number): Promise<number> {
    const before = await heap();
    await pool(256, count, (index) => locks.withLock(`key:${index}`, nothing));
    return (await heap()) - before;
  },
};
export type LimitsApi = typeof api;
serve(api);
