import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { inspect } from 'node:util';
import { Redis } from 'ioredis';
import { LockService, LockUnavailableError } from 'nestjs-redis-lock';
import { freePort } from '../../tools/wait.js';
import {
  afterTest,
  counted,
  failure,
  held,
  logs,
  ownRedis,
  PUSH_ONLY,
  startApp,
  startLocks,
  times,
  until,
} from '../support/app.js';
import { leastAcl } from '../support/samples.js';

/** Uses each feature under contention. */
async function exercise(redis, options = PUSH_ONLY) {
  const [a, b] = await times(2, () => startLocks({ redis, ...options }));
  const [locked, shared, once] = [counted(), counted(), counted()];
  await times(12, async (index) => {
    const locks = [a, b][index % 2];
    await locks.withLock('k', locked.work);
    await locks.withLock('s', shared.work, { permits: 2 });
    await locks.processOnce('m', once.work);
  });
  const lock = await a.acquire('r', { ttl: 600 });
  await failure(b.acquire('r', { wait: 700 }));
  const { holders } = await b.inspect('r');
  await lock.release();
  await a.acquire('f');
  return [
    locked.most,
    shared.runs,
    once.runs,
    holders,
    await b.forceRelease('f'),
    await b.forget('m'),
  ];
}
const WORKS = [1, 12, 1, 1, true, true];
const notices = () => logs.filter((line) => line.startsWith('Redis'));

async function asUser(rules) {
  const server = await ownRedis();
  await server.client.call('ACL', 'SETUSER', 'app', 'on', '>pw', ...rules.split(/\s+/));
  return `redis://app:pw@127.0.0.1:${server.port}`;
}

test('the least ACL of the manual is enough', async () => {
  expect(await exercise(await asUser(leastAcl()))).toEqual(WORKS);
  expect(notices()).toEqual([]);
});

test.each([
  ['no channels', '~* +@all', 'refuses SUBSCRIBE'],
  ['no @dangerous', '~* &* +@all -@dangerous', 'refuses INFO'],
])('an ACL user with %s works, and each app says so once', async (_, rules, notice) => {
  expect(await exercise(await asUser(rules), {})).toEqual(WORKS);
  expect(notices()).toEqual(Array(2).fill(expect.stringContaining(notice)));
});

test('a key that the user may not touch does not fail its neighbours', async () => {
  const locks = await startLocks({ redis: await asUser('~lock:ok* ~redis-lock:* &* +@all') });
  const [good, bad] = await Promise.allSettled([locks.tryAcquire('ok'), locks.tryAcquire('no')]);
  expect(good.value.key).toBe('ok');
  expect(bad.reason.message).toContain('NOPERM');
});

test('with memory full, new work is refused while releases, records and replays go on', async () => {
  const { url, client } = await ownRedis();
  const locks = await startLocks({ redis: url, wait: 100 });
  const [lock, run] = [await locks.acquire('k'), held('value')];
  const call = locks.processOnce('m', run.work);
  await run.started;
  await client.config('SET', 'maxmemory', '1');

  const refused = failure(locks.acquire('new'));
  run.finish();
  await Promise.all([lock.release(), call]);
  expect(await refused).toBeInstanceOf(LockUnavailableError);
  expect((await refused).message).toContain('memory is full');
  expect(await client.keys('lock:*')).toEqual([]);
  expect(await locks.processOnce('m', () => 'again')).toEqual({ duplicate: true, value: 'value' });
  await expect(locks.processOnce('other', () => {})).rejects.toBeInstanceOf(LockUnavailableError);
  await client.config('SET', 'maxmemory', '0');
  expect(await locks.tryAcquire('new')).not.toBeNull();
});

test('TLS works, and a certificate that is not trusted is named', async () => {
  const dir = mkdtempSync(join(tmpdir(), 'redis-lock-tls-'));
  afterTest(() => rmSync(dir, { recursive: true }));
  const [key, cert, port] = [join(dir, 'key'), join(dir, 'cert'), await freePort()];
  const request =
    'req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1';
  execFileSync('openssl', [...request.split(' '), '-keyout', key, '-out', cert], { stdio: 'pipe' });
  await ownRedis([
    `tls-port ${port}`,
    `tls-key-file ${key}`,
    `tls-cert-file ${cert}`,
    'tls-auth-clients no',
  ]);
  expect(await exercise({ host: '127.0.0.1', port, tls: { ca: readFileSync(cert) } })).toEqual(
    WORKS,
  );
  const untrusting = await startLocks({ redis: `REDISS://127.0.0.1:${port}` });
  await expect(untrusting.tryAcquire('k')).rejects.toThrow('self-signed certificate');
});

test('a password with special characters and a database number work', async () => {
  const password = 'p@ss:w/o#r?d%&ü';
  const { port, client } = await ownRedis();
  await client.config('SET', 'requirepass', password);
  expect(await exercise(` redis://:${encodeURIComponent(password)}@127.0.0.1:${port}/3\n`)).toEqual(
    WORKS,
  );
  expect((await client.info('keyspace')).match(/db\d+/g)).toEqual(['db3']);
});

test('a database that does not exist is an error, and not database 0', async () => {
  const { url, client } = await ownRedis();
  await expect((await startLocks({ redis: `${url}/99` })).tryAcquire('k')).rejects.toThrow(
    'DB index',
  );
  expect(await client.dbsize()).toBe(0);
});

test.each([2, 3])('a wrong password says so, and is shown nowhere: RESP%d', async (protocol) => {
  const { port } = await ownRedis(['requirepass right']);
  const locks = await startLocks({
    redis: { host: '127.0.0.1', port, protocol, password: 'hunter2' },
  });
  const error = await failure(locks.tryAcquire('k'));
  expect(error.message).toContain('password is wrong');
  expect(inspect([error, logs], { depth: null })).not.toContain('hunter2');
});

test.each([
  { keyPrefix: 'app:' },
  { protocol: 2 },
  { lazyConnect: true },
  { enableAutoPipelining: true, stringNumbers: true, enableOfflineQueue: false, commandTimeout: 1 },
])("the user's client with %j works", async (options) => {
  const server = await ownRedis();
  const client = new Redis(server.port, '127.0.0.1', options).on('error', () => {});
  afterTest(() => client.disconnect());
  expect(await exercise(client)).toEqual(WORKS);
  expect(await server.client.keys('*')).toEqual([`${options.keyPrefix ?? ''}redis-lock:fence`]);
});

test("the user's client is neither closed nor changed", async () => {
  const client = new Redis((await ownRedis()).url);
  afterTest(() => client.disconnect());
  await client.ping();
  const snapshot = () => inspect([client.options, client.eventNames(), client.mode]);
  const before = snapshot();
  const app = await startApp({ redis: client });
  await app.get(LockService).withLock('k', () => {});
  await app.close();
  expect([snapshot(), await client.ping()]).toEqual([before, 'PONG']);
});

test('SCRIPT FLUSH is not noticed', async () => {
  const { url, client } = await ownRedis();
  const locks = await startLocks({ redis: url });
  await locks.withLock('k', () => client.script('FLUSH'));
  await client.script('FLUSH');
  expect(await locks.tryAcquire('k')).not.toBeNull();
  expect(logs).toEqual([]);
});

test('a primary turned read-only grants nothing, and works again once it is a primary', async () => {
  const { url, client } = await ownRedis();
  const locks = await startLocks({ redis: url });
  const lock = await locks.acquire('k');
  await client.replicaof('127.0.0.1', await freePort());
  await expect(locks.acquire('other', { wait: 300 })).rejects.toThrow('read-only');
  await client.replicaof('NO', 'ONE');
  await locks.withLock('other', () => {});
  await lock.release();
  expect(await client.exists('lock:k')).toBe(0);
});

test('an eviction policy that can drop keys is reported at start-up', async () => {
  const { url } = await ownRedis(['maxmemory 100mb', 'maxmemory-policy volatile-lru']);
  await startLocks({ redis: url });
  await until(() => logs.length);
  expect(logs).toEqual([expect.stringMatching(/volatile-lru.*Set it to noeviction/)]);
});
