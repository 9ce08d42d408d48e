import { setTimeout as sleep } from 'node:timers/promises';
import { LockLostError, LockTimeoutError, LockUsageError } from 'nestjs-redis-lock';
import { aborted, counted, PUSH_ONLY, times, until } from '../support/app.js';

const READ = { mode: 'shared' };

export function sharingSuite(pair) {
  test('all permits are used under load, and never more', async () => {
    const replicas = await pair();
    const seen = counted(() => sleep(20));
    const fences = await times(60, (index) =>
      replicas[index % 2].withLock('k', (lock) => seen.work().then(() => lock.fence), {
        permits: 3,
        ...PUSH_ONLY,
      }),
    );
    expect(seen).toMatchObject({ runs: 60, most: 3 });
    expect(new Set(fences).size).toBe(60);
  });

  test('permits are renewed, counted, and revoked together', async () => {
    const [a, b] = await pair({ ttl: 600 });
    const permits = await times(2, () => a.acquire('k', { permits: 2 }));
    await expect(b.acquire('k', { permits: 2, wait: 1300 })).rejects.toBeInstanceOf(
      LockTimeoutError,
    );
    expect(await b.inspect('k')).toMatchObject({ holders: 2, holder: { pid: process.pid } });
    await b.forceRelease('k');
    expect(await times(2, (index) => aborted(permits[index].signal))).toEqual(
      Array(2).fill(expect.any(LockLostError)),
    );
  });

  test('callers that disagree on the permits get the smallest number among those present', async () => {
    const [a, b] = await pair();
    const strict = await a.acquire('k', { permits: 2 });
    await b.acquire('k', { permits: 4 });
    expect(await b.tryAcquire('k', { permits: 4 })).toBeNull();
    await strict.release();
    await times(2, () => b.acquire('k', { permits: 4, wait: 0 }));
    expect(await a.tryAcquire('k', { permits: 2 })).toBeNull();
    expect(await a.tryAcquire('k')).toBeNull();
    expect(await b.tryAcquire('k', { permits: 4 })).not.toBeNull();
    expect(await b.tryAcquire('k', { permits: 4 })).toBeNull();
  });

  test('readers share, and wait for a writer', async () => {
    const [a, b] = await pair();
    const writer = await a.acquire('k');
    expect(await b.tryAcquire('k', READ)).toBeNull();
    const waiting = times(100, (index) =>
      [a, b][index % 2].acquire('k', { ...READ, ...PUSH_ONLY }),
    );
    await until(async () => (await a.inspect('k')).waiters > 50);
    await writer.release();
    const readers = await waiting;
    await times(99, (index) => readers[index].release());
    expect(await b.tryAcquire('k')).toBeNull();
    await readers[99].release();
    expect(await a.inspect('k')).toBeNull();
  });

  test('a writer is alone, and a stream of readers does not starve it', async () => {
    const [a, b] = await pair();
    const reading = counted(() => sleep(3));
    let written = false;
    const readers = times(10, async (index) => {
      while (!written) await [a, b][index % 2].withLock('k', reading.work, READ);
    });
    await until(() => reading.most > 2);
    const write = async () => [reading.now, await sleep(20).then(() => reading.now)];
    expect(await b.withLock('k', write).finally(() => (written = true))).toEqual([0, 0]);
    await readers;
  });

  test('readers that stood behind a writer enter when it gives up', async () => {
    const [a, b] = await pair();
    const controller = new AbortController();
    await a.acquire('k', READ);
    const writer = b.acquire('k', { signal: controller.signal }).catch(() => 'gave up');
    await until(async () => (await a.inspect('k')).waiters === 1);
    expect(await a.tryAcquire('k', READ)).toBeNull();
    const reader = a.withLock('k', () => 'read', { ...READ, ...PUSH_ONLY });
    controller.abort();
    expect([await writer, await reader]).toEqual(['gave up', 'read']);
  });

  test('reading inside a write lock works; writing inside a read lock is an error', async () => {
    const [a] = await pair();
    const seen = counted();
    await a.withLock('k', () => times(3, () => a.withLock('k', seen.work, READ)));
    expect(seen.most).toBe(3);
    const upgrade = a.withLock('k', () => a.withLock('k', seen.work, { wait: Infinity }), READ);
    await expect(upgrade).rejects.toBeInstanceOf(LockUsageError);
    await expect(upgrade).rejects.toThrow('Take the stricter lock first');
  });

  test('calls nested in a permit share it one at a time', async () => {
    const [a] = await pair();
    const [seen, options] = [counted(), { permits: 2 }];
    await times(2, () =>
      a.withLock('k', () => times(4, () => a.withLock('k', seen.work, options)), options),
    );
    expect(seen.runs).toBe(8);
    expect(seen.most).toBeLessThanOrEqual(2);
  });
}
