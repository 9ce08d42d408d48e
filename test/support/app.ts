import { join } from 'node:path';
import { setImmediate as turn } from 'node:timers/promises';
import { Test } from '@nestjs/testing';
import { LockService, RedisLockModule } from 'nestjs-redis-lock';
import { Remote } from '../../tools/processes.js';
import { FaultProxy } from '../../tools/proxy.js';
import { RedisServer } from '../../tools/redis-server.js';
import { startPair, stopAll } from '../../tools/topologies.js';

export { until } from '../../tools/wait.js';

const cleanUps = [];

/** What Nest's logger got during this test. */
export const logs = [];
const record = (message) =>
  void logs.push(Error.isError(message) ? `${message} ${message.cause}` : `${message}`);
const logger = { log() {}, warn: record, error: record };

export function afterTest(action) {
  cleanUps.push(action);
}

export async function cleanUp() {
  while (cleanUps.length > 0) await cleanUps.pop()();
  logs.length = 0;
}

/** One server for the whole file, emptied before each test. */
export function sharedRedis() {
  const redis = {};
  beforeAll(async () => {
    const server = await RedisServer.start();
    Object.assign(redis, { server, url: server.url, port: server.port, client: server.client });
  });
  beforeEach(() => redis.client.flushall());
  afterAll(() => redis.server.stop());
  return redis;
}

export async function ownRedis(config = []) {
  const server = await RedisServer.start(config);
  afterTest(() => server.stop());
  return server;
}

/** A primary and its replica. */
export async function ownPair(primaryConfig = []) {
  const servers = await startPair(primaryConfig);
  afterTest(() => stopAll(servers));
  return servers;
}

export async function proxyTo({ port }) {
  const proxy = await FaultProxy.start(port);
  afterTest(() => proxy.stop());
  return proxy;
}

export function compile(options, { imports = [], ...metadata } = {}) {
  const locks = RedisLockModule.forRoot({ name: 'test', shutdownTimeout: 0, ...options });
  return Test.createTestingModule({ imports: [locks, ...imports], ...metadata })
    .setLogger(logger)
    .compile();
}

/** An app with no server: a replica of the service under test. */
export async function startApp(options, metadata) {
  const app = await compile(options, metadata);
  afterTest(() => app.close());
  return app.init();
}

export async function startLocks(options) {
  return (await startApp(options)).get(LockService);
}

export async function startHttp(options, metadata, { adapter, prepare } = {}) {
  const module = await compile(options, metadata);
  const settings = { forceCloseConnections: true };
  const app = adapter
    ? module.createNestApplication(adapter, settings)
    : module.createNestApplication(settings);
  afterTest(() => app.close());
  await prepare?.(app);
  await app.listen(0, '127.0.0.1');
  return { app, url: await app.getUrl(), locks: app.get(LockService) };
}

/** A real process that runs a file of `test/fixtures`, whose `start` gets `args`. */
export async function startProcess(fixture, ...args) {
  const remote = new Remote(join(import.meta.dirname, '../fixtures', `${fixture}.ts`));
  afterTest(() => remote.kill());
  await remote.call('start', ...args);
  return remote;
}

/** Work that runs until it is told to end. */
export function held(value) {
  const [started, ended] = [Promise.withResolvers(), Promise.withResolvers()];
  const work = (lock) => {
    started.resolve(lock);
    return ended.promise;
  };
  return { work, started: started.promise, finish: () => ended.resolve(value), fail: ended.reject };
}

/** Work that counts its runs, and how many of them overlapped. */
export function counted(pause = turn) {
  const seen = {
    runs: 0,
    now: 0,
    most: 0,
    work: async () => {
      const run = ++seen.runs;
      seen.most = Math.max(seen.most, ++seen.now);
      await pause();
      seen.now--;
      return run;
    },
  };
  return seen;
}

export function times(count, make) {
  return Promise.all(Array.from({ length: count }, (_, index) => make(index)));
}

export function aborted(signal) {
  return new Promise((resolve) => {
    if (signal.aborted) resolve(signal.reason);
    signal.addEventListener('abort', () => resolve(signal.reason));
  });
}

/** The error of a promise that must reject. It is caught at once, so it can be awaited later. */
export function failure(promise) {
  return promise.then(
    (value) => ({ unexpectedSuccess: value }),
    (error) => error,
  );
}

export function blockEventLoop(ms) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}

/** Timed retries too slow to matter, so that only a push wake-up can serve the waiter. */
export const PUSH_ONLY = { wait: 3_600_000, retry: { baseDelay: 3_600_000 } };
