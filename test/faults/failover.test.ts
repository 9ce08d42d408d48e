import { LockLostError, LockUnavailableError } from 'nestjs-redis-lock';
import { SentinelGroup } from '../../tools/topologies.js';
import {
  aborted,
  afterTest,
  counted,
  failure,
  held,
  logs,
  ownPair,
  ownRedis,
  PUSH_ONLY,
  startLocks,
  times,
  until,
} from '../support/app.js';

test('a grant, a renewal and a record count only once the replica has them', async () => {
  const [primary, replica] = await ownPair();
  const locks = await startLocks({ redis: primary.url });
  const [lock, run, seen] = [await locks.acquire('held', { ttl: 1000 }), held('value'), counted()];
  const call = locks.processOnce('m', run.work);
  await run.started;
  replica.pause();

  run.finish();
  const error = await failure(locks.withLock('k', seen.work, { wait: 1500 }));
  expect(error).toBeInstanceOf(LockUnavailableError);
  expect(error.message).toContain('0 of 1 replicas');
  expect(await aborted(lock.signal)).toBeInstanceOf(LockLostError);
  expect((await call).value).toBe('value');
  expect(logs).toContainEqual(expect.stringContaining('its record is not written yet'));
  expect(seen.runs).toBe(0);
  replica.resume();
  expect(await locks.withLock('k', () => replica.client.exists('lock:k', 'message:test:m'))).toBe(
    2,
  );
});

test('a call that ends while it waits for the replica again still names the replica', async () => {
  const [primary, replica] = await ownPair();
  const locks = await startLocks({ redis: primary.url });
  await locks.withLock('warm', () => {});
  replica.pause();
  await expect(locks.acquire('k', { wait: 700 })).rejects.toThrow('0 of 1 replicas');
});

test('a hand-over counts only once the replica has it', async () => {
  const [primary, replica] = await ownPair();
  const [a, b] = await times(2, () => startLocks({ redis: primary.url }));
  const lock = await a.acquire('k');
  const next = failure(b.acquire('k', { ...PUSH_ONLY, wait: 2000 }));
  await until(async () => (await a.inspect('k')).waiters === 1);
  replica.pause();
  await lock.release();
  expect(await next).toBeInstanceOf(LockUnavailableError);
});

test('one WAIT serves a whole batch, and none is sent without a replica or with replicas: 0', async () => {
  const [[primary], alone] = [await ownPair(), await ownRedis()];
  const waitsFor = async (server, options) => {
    const locks = await startLocks({ redis: server.url, ...options });
    await server.client.config('RESETSTAT');
    await times(200, (index) => locks.withLock(index, () => {}));
    return Number(/calls=(\d+)/.exec(await server.info('cmdstat_wait'))?.[1] ?? 0);
  };
  expect([1, 2, 3, 4]).toContain(await waitsFor(primary));
  expect([await waitsFor(primary, { replicas: 0 }), await waitsFor(alone)]).toEqual([0, 0]);
});

test('replicas sets how many must confirm, connected or not', async () => {
  const [primary] = await ownPair();
  const locks = await startLocks({ redis: primary.url, replicas: '2' });
  await expect(locks.tryAcquire('k')).rejects.toThrow('1 of 2 replicas');
});

test('a primary whose replica left is not trusted at once, and then goes on alone', async () => {
  const [primary, replica] = await ownPair();
  const locks = await startLocks({ redis: primary.url });
  await locks.withLock('k', () => {});
  await replica.client.replicaof('NO', 'ONE');
  // Longer than a heartbeat, so the process has seen that the replica is gone.
  await expect(locks.acquire('k', { wait: 1700 })).rejects.toBeInstanceOf(LockUnavailableError);
  expect(await locks.withLock('k', () => 'served', { wait: 30_000 })).toBe('served');
});

test.each([
  ['empty', []],
  ['with its data', ['appendonly yes', 'appendfsync always']],
])(
  'a primary that restarts %s while its replica is promoted is not trusted at once',
  async (_, config) => {
    const [primary, replica] = await ownPair(config);
    const locks = await startLocks({ redis: primary.url, ttl: 200 });
    await locks.processOnce('m', () => {});
    await primary.crash();
    await replica.client.replicaof('NO', 'ONE');
    await primary.boot();
    await expect(locks.acquire('k', { wait: 1700 })).rejects.toBeInstanceOf(LockUnavailableError);
    expect(await locks.withLock('k', () => 'served', { wait: 30_000 })).toBe('served');
  },
);

test('a replica that joins later is waited for', async () => {
  const primary = await ownRedis();
  const locks = await startLocks({ redis: primary.url });
  await locks.withLock('k', () => {});
  await ownRedis([`replicaof 127.0.0.1 ${primary.port}`]);
  expect(await until(() => locks.withLock('k', () => primary.info('cmdstat_wait')))).toContain(
    'calls=',
  );
});

test('where WAIT is refused, work goes on and it is said once', async () => {
  const [primary] = await ownPair();
  await primary.client.call('ACL', 'SETUSER', 'app', 'on', 'nopass', '~*', '&*', '+@all', '-wait');
  const locks = await startLocks({ redis: `redis://app:x@127.0.0.1:${primary.port}` });
  await locks.withLock('k', () => locks.withLock('other', () => {}));
  expect(logs).toEqual([expect.stringContaining('refuses WAIT')]);
});

test.each(['crash', 'pause'])(
  'locks, waiters and records outlive a Sentinel failover: %s',
  async (fault) => {
    const group = await SentinelGroup.start();
    afterTest(() => group.stop());
    const [primary, replica] = await group.settled();
    const [a, b] = await times(2, () =>
      startLocks({ redis: group.options, ttl: 120_000, wait: 50_000 }),
    );
    // A server that has only just started could be the old one, restarted from a snapshot.
    await until(async () => Number(await replica.info('uptime_in_seconds')) > 4);
    const lock = await a.acquire('k');
    await a.processOnce('m', () => 'first');
    const next = b.acquire('k');
    await primary[fault]();

    expect(await b.processOnce('m', () => 'again')).toEqual({ duplicate: true, value: 'first' });
    expect(await replica.info('role')).toBe('master');
    await a.withLock('other', () => {});
    expect(await b.tryAcquire('k')).toBeNull();
    await lock.release();
    expect((await next).fence).toBeGreaterThan(lock.fence);
  },
  120_000,
);
