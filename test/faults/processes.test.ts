import { hostname } from 'node:os';
import {
  failure,
  logs,
  PUSH_ONLY,
  sharedRedis,
  startLocks,
  startProcess,
  times,
  until,
} from '../support/app.js';

const redis = sharedRedis();
const replica = (options) => startProcess('replica', { redis: redis.url, ...options });

test('three processes add to a counter: nothing is lost under the lock, and some is without', async () => {
  const replicas = await times(3, () => replica());
  await Promise.all(replicas.map((each) => each.call('add', 100, true)));
  expect(await redis.client.getdel('counter')).toBe('1200');
  await Promise.all(replicas.map((each) => each.call('add', 100, false)));
  expect(Number(await redis.client.get('counter'))).toBeLessThan(1200);
});

test.each([
  ['lock', {}, 1],
  ['permit', { permits: 2 }, 2],
  ['read lock', { mode: 'shared' }, 1],
])('a killed holder frees its %s within a lease', async (_, options, count) => {
  const [holder, locks] = [await replica({ ttl: 1000 }), await startLocks({ redis: redis.url })];
  const [fence] = await times(count, () => holder.call('hold', 'k', options));
  const wanted = options.permits ? options : {};
  expect(await locks.tryAcquire('k', wanted)).toBeNull();
  await holder.kill();
  expect(await redis.client.pttl('lock:k')).toBeLessThanOrEqual(1001);
  expect((await locks.acquire('k', wanted)).fence).toBeGreaterThan(fence);
});

test("a dead holder's permit returns while another holder keeps the key alive", async () => {
  const [holder, locks] = [await replica({ ttl: 500 }), await startLocks({ redis: redis.url })];
  await holder.call('hold', 'k', { permits: 2 });
  await locks.acquire('k', { permits: 2 });
  await holder.kill();
  await locks.acquire('k', { permits: 2 });
  expect(await locks.tryAcquire('k', { permits: 2 })).toBeNull();
});

test("a paused holder is told and fenced, and cannot release its successor's lock", async () => {
  const [paused, next] = [await replica({ ttl: 500 }), await replica()];
  const stale = failure(paused.call('write', 'stale', true));
  await until(() => paused.notes.includes('holding'));
  paused.child.kill('SIGSTOP');
  await next.call('write', 'fresh');
  await next.call('hold', 'row');
  const token = await redis.client.get('lock:row');
  paused.child.kill('SIGCONT');

  expect((await stale).name).toBe('LockLostError');
  expect(paused.notes).toEqual(['holding', 'refused']);
  expect(await redis.client.hget('row', 'value')).toBe('fresh');
  await paused.call('enter', 'other');
  expect(await redis.client.get('lock:row')).toBe(token);
});

test.each([
  ['killed', 'SIGKILL', PUSH_ONLY],
  ['frozen', 'SIGSTOP', {}],
])('a %s waiter does not make the next wait out a lease', async (_, signal, options) => {
  const hour = { ttl: 3_600_000 };
  const [a, b, d] = await times(3, () => startLocks({ redis: redis.url, ...hour }));
  const c = await replica(hour);
  const lock = await a.acquire('k');
  const queued = (count) => until(async () => (await a.inspect('k')).waiters === count);
  const order = [];
  const calls = [b.withLock('k', () => order.push('B'), options)];
  await queued(1);
  void c.call('enter', 'k');
  await queued(2);
  calls.push(d.withLock('k', () => order.push('D'), options));
  await queued(3);
  if (signal === 'SIGKILL') await c.kill();
  else c.child.kill(signal);
  await lock.release();
  await Promise.all(calls);
  expect(order).toEqual(['B', 'D']);
});

test('a crash during once-only work frees the id for the next delivery', async () => {
  const [crashing, locks] = [await replica({ ttl: 500 }), await startLocks({ redis: redis.url })];
  await crashing.call('claimForever', 'm');
  const next = locks.processOnce('m', () => 'second');
  await crashing.kill();
  expect(await next).toEqual({ duplicate: false, value: 'second' });
});

test('a timeout is logged with the process that holds the lock', async () => {
  const [holder, locks] = [
    await replica({ name: 'billing:eu' }),
    await startLocks({ redis: redis.url }),
  ];
  await holder.call('hold', 'k');
  await failure(locks.acquire('k', { wait: 0 }));
  expect(logs).toEqual([
    expect.stringContaining(`held by "billing:eu" on "${hostname()}", pid ${holder.child.pid}.`),
  ]);
});

test('after app.close() the process ends by itself, and leaves a held key to its lease', async () => {
  const app = await replica({ shutdownTimeout: 50, ttl: 3_600_000 });
  await app.call('hold', 'k');
  const waiter = failure(app.call('enter', 'k', { wait: 3_600_000 }));
  await app.call('close');
  expect((await waiter).name).toBe('LockUnavailableError');
  await until(() => app.child.exitCode === 0);
  expect(await redis.client.exists('lock:k')).toBe(1);
});
