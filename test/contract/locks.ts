import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { currentLock, LockKeyError, LockLostError, LockTimeoutError } from 'nestjs-redis-lock';
import {
  aborted,
  blockEventLoop,
  counted,
  failure,
  held,
  PUSH_ONLY,
  times,
  until,
} from '../support/app.js';

export function lockSuite(pair, { ordered }) {
  test('50 parallel calls on two replicas hold the key one at a time, with rising fences', async () => {
    const replicas = await pair();
    const seen = counted();
    const fences = [];
    await times(50, (index) =>
      replicas[index % 2].withLock('k', (lock) => {
        fences.push(lock.fence);
        return seen.work();
      }),
    );
    expect(seen).toMatchObject({ runs: 50, most: 1 });
    expect(fences.every((fence) => Number.isSafeInteger(fence))).toBe(true);
    expect(fences).toEqual([...new Set(fences)].sort((a, b) => a - b));
  });

  test('the result, or the very error, comes back and the key is free', async () => {
    const [a, b] = await pair();
    const error = new Error('own');
    expect(await a.withLock('k', async (lock) => [lock.key, currentLock() === lock])).toEqual([
      'k',
      true,
    ]);
    await expect(a.withLock('k', () => Promise.reject(error))).rejects.toBe(error);
    expect(currentLock()).toBeUndefined();
    expect(await b.tryAcquire('k')).not.toBeNull();
  });

  test('a busy key is null, a skip or a timeout, and the work does not run', async () => {
    const [a, b] = await pair();
    const seen = counted();
    await a.acquire('k');
    expect(await b.tryAcquire('lock:k')).toBeNull();
    expect(await b.withLock('k', seen.work, { ifBusy: 'skip' })).toBeUndefined();
    const waits = [
      { wait: 0 },
      { wait: 30 },
      { wait: 60 },
      { retry: { maxRetries: 2, baseDelay: 5 }, wait: Infinity },
    ];
    for (const error of await times(4, (index) =>
      failure(b.withLock('k', seen.work, waits[index])),
    )) {
      expect(error).toBeInstanceOf(LockTimeoutError);
    }
    expect(seen.runs).toBe(0);
    expect(await b.tryAcquire('other')).not.toBeNull();
  });

  test('await using releases, and a second release cannot free the next holder', async () => {
    const [a, b] = await pair();
    let first;
    {
      await using lock = await a.acquire(42);
      first = lock;
      expect(await b.tryAcquire('42')).toBeNull();
    }
    await b.acquire('42');
    await first.release();
    expect(await a.tryAcquire('42')).toBeNull();
  });

  test('a release wakes the waiter', async () => {
    const [a, b] = await pair();
    const lock = await a.acquire('k');
    const next = b.acquire('k', PUSH_ONLY);
    await until(async () => (await a.inspect('k')).waiters === 1);
    await lock.release();
    expect((await next).fence).toBeGreaterThan(lock.fence);
  });

  if (ordered) {
    test('waiters are served in order of arrival, across replicas', async () => {
      const replicas = await pair();
      const lock = await replicas[0].acquire('k');
      const [order, calls] = [[], []];
      for (const [index, replica] of [1, 1, 0, 1, 0, 0, 1].entries()) {
        // Each holds past the few milliseconds in which a process may pass the lock on locally.
        calls.push(replicas[replica].withLock('k', () => sleep(5, order.push(index)), PUSH_ONLY));
        await sleep(100);
      }
      await lock.release();
      await Promise.all(calls);
      expect(order).toEqual([0, 1, 2, 3, 4, 5, 6]);
    });
  }

  test('a replica that keeps asking does not starve another', async () => {
    const [a, b] = await pair();
    const seen = counted();
    let served = false;
    const greedy = times(8, async () => {
      while (!served) await a.withLock('k', seen.work);
    });
    await until(() => seen.runs > 20);
    await b.withLock('k', seen.work).finally(() => (served = true));
    await greedy;
    expect(seen.most).toBe(1);
  });

  test('a cancelled waiter never runs and holds nobody up', async () => {
    const [a, b] = await pair();
    const [seen, controller] = [counted(), new AbortController()];
    const lock = await a.acquire('k');
    const cancelled = failure(b.withLock('k', seen.work, { signal: controller.signal }));
    const next = b.withLock('k', () => 'next', PUSH_ONLY);
    await until(async () => (await a.inspect('k')).waiters > 0);
    controller.abort('enough');
    expect(await cancelled).toBe('enough');
    await lock.release();
    expect(await next).toBe('next');
    await expect(b.withLock('free', seen.work, { signal: controller.signal })).rejects.toBe(
      'enough',
    );
    expect(seen.runs).toBe(0);
  });

  test('a lease is renewed while its holder lives', async () => {
    const [a, b] = await pair({ ttl: 600 });
    const lock = await a.acquire('k');
    await expect(b.acquire('k', { wait: 1500 })).rejects.toBeInstanceOf(LockTimeoutError);
    await lock.release();
  });

  test('past maxHold the signal aborts before the next holder enters, and the call fails', async () => {
    const [a, b] = await pair();
    const hung = held('too late');
    const call = failure(a.withLock('k', hung.work, { maxHold: 100 }));
    const { signal, fence } = await hung.started;
    const next = await b.acquire('k');
    expect(signal.reason).toBeInstanceOf(LockLostError);
    expect(next.fence).toBeGreaterThan(fence);
    hung.finish();
    expect(await call).toBe(signal.reason);
    expect(await a.tryAcquire('k')).toBeNull();
  });

  test('an event loop blocked past the lease ends in LockLostError, though no timer fired', async () => {
    const [a] = await pair();
    await a.withLock('warm', () => {});
    let told;
    const call = a.withLock(
      'k',
      (lock) => {
        blockEventLoop(370);
        told = lock.signal.aborted;
      },
      { ttl: 400 },
    );
    await expect(call).rejects.toBeInstanceOf(LockLostError);
    expect(told).toBe(true);
  });

  test("the handler's own error wins over the loss of its lock", async () => {
    const [a] = await pair();
    const error = new Error('own');
    const work = async ({ signal }) => {
      await aborted(signal);
      throw error;
    };
    await expect(a.withLock('k', work, { maxHold: 50 })).rejects.toBe(error);
  });

  test('holdAtLeast keeps the key after the call has returned, also past its lease', async () => {
    const [a, b] = await pair({ ttl: 300 });
    await a.withLock('long', () => sleep(150), { holdAtLeast: 60_000 });
    expect((await b.inspect('long')).leaseLeft).toBeGreaterThan(30_000);
    expect(await a.tryAcquire('long')).toBeNull();
    await a.withLock('short', () => {}, { holdAtLeast: 100, ttl: 3_600_000 });
    expect(await b.withLock('short', () => 'free again')).toBe('free again');
  });

  test('inspect names the holder, and forceRelease tells it and raises the fence', async () => {
    const [a, b] = await pair({ ttl: 3_600_000 });
    expect(await b.inspect('k')).toBeNull();
    expect(await b.forceRelease('k')).toBe(false);
    const lock = await a.acquire('k');
    const waiting = b.acquire('k', PUSH_ONLY);
    await until(async () => (await a.inspect('k')).waiters === 1);
    expect(await b.inspect('k')).toEqual({
      holder: { name: 'test', host: hostname(), pid: process.pid },
      holders: 1,
      leaseLeft: expect.closeTo(3_600_000, -6),
      waiters: 1,
    });
    expect(await b.forceRelease('k')).toBe(true);
    expect(await aborted(lock.signal)).toBeInstanceOf(LockLostError);
    expect((await waiting).fence).toBeGreaterThan(lock.fence);
    await expect(lock.release()).rejects.toBeInstanceOf(LockLostError);
  });

  test.each([
    '{',
    '}',
    '{}',
    'a{b}c',
    '{}{x}',
    '}{',
    'a b\r\n"\\',
    'ключ🔒',
    '__proto__',
    'x'.repeat(1024),
  ])('the key %#, whatever its characters, locks and wakes', async (key) => {
    const [a, b] = await pair();
    const lock = await a.acquire(key);
    const next = b.withLock(key, ({ fences }) => Object.keys(fences), PUSH_ONLY);
    await until(async () => (await a.inspect(key)).waiters === 1);
    await lock.release();
    expect(await next).toEqual([key]);
  });

  test('several keys in opposite orders, some repeated, never deadlock', async () => {
    const replicas = await pair();
    const seen = counted();
    const orders = [
      ['x', 'y'],
      ['y', 'x'],
      ['y', 'z', 'lock:y', 'x', 'x'],
    ];
    await times(30, (index) => replicas[index % 2].withLock(orders[index % 3], seen.work));
    expect(seen).toMatchObject({ runs: 30, most: 1 });
    const lock = await replicas[0].acquire(['y', 'x']);
    expect(lock.key).toBe('y');
    expect(lock.fences).toEqual({ y: lock.fence, x: expect.any(Number) });
  });

  test('several keys are taken all or none', async () => {
    const [a, b] = await pair();
    await a.acquire('y');
    expect(await b.tryAcquire(['x', 'y', 'z'], { holdAtLeast: 60_000 })).toBeNull();
    await expect(b.acquire(['x', 'y'], { wait: 30 })).rejects.toBeInstanceOf(LockTimeoutError);
    await expect(b.acquire(['x', undefined])).rejects.toBeInstanceOf(LockKeyError);
    await expect(b.acquire([])).rejects.toBeInstanceOf(LockKeyError);
    expect(await a.tryAcquire(['x', 'z'])).not.toBeNull();
  });

  test('losing one of several keys aborts the signal', async () => {
    const [a, b] = await pair();
    const work = async ({ signal }) => {
      await b.forceRelease('y');
      await aborted(signal);
    };
    await expect(a.withLock(['x', 'y'], work)).rejects.toMatchObject({
      code: 'LOCK_LOST',
      key: 'y',
    });
    expect(await b.tryAcquire('x')).not.toBeNull();
  });
}
