import { LockLostError, LockUnavailableError, LockUsageError, WithLock } from 'nestjs-redis-lock';
import {
  aborted,
  counted,
  ownRedis,
  proxyTo,
  startApp,
  startLocks,
  times,
  until,
} from '../support/app.js';

const HOUR = 3_600_000;

async function quorum() {
  const servers = await times(3, () => ownRedis());
  const holding = async (key) =>
    (await Promise.all(servers.map(({ client }) => client.exists(key)))).join('');
  return { servers, holding, redis: { quorum: servers.map(({ url }) => url) } };
}

test.each(['crash', 'pause'])('locks go on without waiting for a minority: %s', async (fault) => {
  const { servers, redis } = await quorum();
  // Shorter than it takes to give a silent server up, so waiting for it would lose each lease.
  const replicas = await times(2, () => startLocks({ redis, ttl: 1000 }));
  await times(2, (index) => replicas[index].withLock('warm', () => {}));
  await servers[0][fault]();
  const seen = counted();
  await times(40, (index) => replicas[index % 2].withLock('k', seen.work));
  expect(seen).toMatchObject({ runs: 40, most: 1 });
  await replicas[0].acquire('k');
  expect(await replicas[1].tryAcquire('k')).toBeNull();
});

test('without a majority nothing is granted or left held, and holders are told', async () => {
  const { servers, redis } = await quorum();
  const locks = await startLocks({ redis });
  const lock = await locks.acquire('held', { ttl: 500 });
  await Promise.all([servers[0].crash(), servers[1].crash()]);
  await expect(locks.tryAcquire('k', { ttl: HOUR })).rejects.toBeInstanceOf(LockUnavailableError);
  expect(await aborted(lock.signal)).toBeInstanceOf(LockLostError);
  await until(async () => (await servers[2].client.exists('lock:k')) === 0);
});

test('a try that wins only a minority gives it back, and a stale minority blocks nobody', async () => {
  const { servers, redis, holding } = await quorum();
  const locks = await startLocks({ redis, ttl: HOUR });
  await times(2, (index) => servers[index].client.set('lock:k', 'foreign'));
  expect(await locks.tryAcquire('k')).toBeNull();
  await until(async () => (await holding('lock:k')) === '110');
  await servers[0].client.del('lock:k');
  await locks.withLock('k', () => {});
  await until(async () => (await holding('lock:k')) === '010');
});

test("fences rise when the majority changes and the servers' clocks differ", async () => {
  const { servers } = await quorum();
  await servers[0].client.set('redis-lock:fence', (Date.now() + HOUR) * 1000);
  const fenceWithout = async (missing) => {
    const proxy = await proxyTo(servers[missing]);
    proxy.refuse = true;
    const urls = servers.map(({ url }, index) => (index === missing ? proxy.url : url));
    return (await startLocks({ redis: { quorum: urls } })).withLock('k', ({ fence }) => fence);
  };
  const first = await fenceWithout(2);
  expect(await fenceWithout(0)).toBeGreaterThan(first);
});

test('what a quorum does not offer is refused, by decorators at start-up', async () => {
  const { redis } = await quorum();
  const locks = await startLocks({ redis });
  for (const call of [
    () => locks.acquire('k', { permits: 2 }),
    () => locks.acquire('k', { mode: 'shared' }),
    () => locks.processOnce('m', () => {}),
    () => locks.forget('m'),
  ]) {
    await expect(call()).rejects.toBeInstanceOf(LockUsageError);
  }
  class Vendor {
    @WithLock('api', { permits: 5 })
    async call() {}
  }
  await expect(startApp({ redis }, { providers: [Vendor] })).rejects.toThrow(
    'Vendor.call: A quorum offers exclusive locks only',
  );
});
