import { jest } from '@jest/globals';
import { HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { context, metrics, SpanStatusCode, trace } from '@opentelemetry/api';
import { AsyncLocalStorageContextManager } from '@opentelemetry/context-async-hooks';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import {
  InMemorySpanExporter,
  SimpleSpanProcessor,
  TracerProvider,
} from '@opentelemetry/sdk-trace';
import { LockService, ProcessOnce, RedisLockHealthIndicator, WithLock } from 'nestjs-redis-lock';
import { LockTelemetryModule } from 'nestjs-redis-lock/opentelemetry';
import { filter, map } from 'rxjs';
import {
  aborted,
  afterTest,
  counted,
  failure,
  logs,
  ownPair,
  ownRedis,
  sharedRedis,
  startApp,
  startLocks,
  times,
  until,
} from './support/app.js';

const redis = sharedRedis();

class Orders {
  @WithLock('order:<0>', { wait: 20 })
  async pay(_id) {}
  @ProcessOnce()
  async book(_id) {}
}

/** Makes each kind of event happen once or more. */
async function useEverything(app) {
  const [orders, locks] = [app.get(Orders), app.get(LockService)];
  await orders.pay(1);
  await orders.book('m');
  await orders.book('m');
  const lock = await locks.acquire('order:1', { label: 'manual' });
  await failure(orders.pay(1));
  await locks.forceRelease('order:1');
  await aborted(lock.signal);
  await failure(lock.release());
}

describe('events', () => {
  test('tell what happened, with key, label and durations', async () => {
    const app = await startApp({ redis: redis.url }, { providers: [Orders] });
    const events = [];
    app.get(LockService).events$.subscribe((event) => events.push(event));
    await useEverything(app);
    const [waited, held] = [expect.any(Number), expect.any(Number)];
    const [pay, manual] = [
      { key: 'order:1', label: 'Orders.pay' },
      { key: 'order:1', label: 'manual' },
    ];
    const book = { key: 'message:test.Orders.book:m', label: 'Orders.book' };
    expect(events).toEqual([
      { type: 'acquired', ...pay, waited },
      { type: 'released', ...pay, held, lost: false },
      { type: 'acquired', ...book, waited },
      { type: 'released', ...book, held, lost: false },
      { type: 'processed', ...book, held },
      { type: 'duplicate', ...book, waited },
      { type: 'acquired', ...manual, waited },
      { type: 'timedOut', ...pay, waited, holder: expect.objectContaining({ pid: process.pid }) },
      { type: 'lost', ...manual, held, reason: 'Redis no longer has it' },
      { type: 'released', ...manual, held, lost: true },
    ]);
    expect(events[7].waited).toBeGreaterThanOrEqual(20);
  });

  test('a listener that throws breaks no lock and no other listener', async () => {
    const locks = await startLocks({ redis: 'memory' });
    const [seen, heard] = [counted(), []];
    const boom = () => {
      throw new Error('boom');
    };
    const timers = jest.spyOn(globalThis, 'setTimeout');
    afterTest(() => timers.mockRestore());
    locks.events$.subscribe(boom);
    locks.events$.subscribe({ next: async () => boom() });
    locks.events$.pipe(filter(Boolean)).subscribe(boom);
    locks.events$.pipe(map(boom)).subscribe();
    locks.events$.pipe(map(({ type }) => type)).subscribe((type) => heard.push(type));
    await times(3, () => locks.withLock('k', seen.work));
    expect([seen.runs, heard.length]).toEqual([3, 6]);
    expect(logs).toEqual(['A listener of events$ threw "boom".']);
    // RxJS rethrows from a timer with no delay.
    expect(timers.mock.calls.filter(([, delay]) => delay === undefined)).toEqual([]);
  });
});

describe('logs', () => {
  /** Moves the monotonic clock ahead. */
  function skip(ms) {
    const now = performance.now.bind(performance);
    const clock = jest.spyOn(performance, 'now').mockImplementation(() => now() + ms);
    afterTest(() => clock.mockRestore());
  }

  test('are silent when all is well', async () => {
    const locks = await startLocks({ redis: redis.url });
    await times(20, () => locks.withLock('k', () => locks.processOnce('m', counted().work)));
    await locks.acquire('k');
    await locks.tryAcquire('k');
    expect(logs).toEqual([]);
  });

  test('escape keys, and are limited in rate', async () => {
    const locks = await startLocks({ redis: 'memory', ttl: 3_600_000, wait: 0 });
    const key = 'a\n[Nest] forged\u001b[31m\u202e\u2028';
    await locks.acquire(key);
    await times(50, () => failure(locks.acquire(key)));
    skip(10_001);
    await failure(locks.acquire(key));
    expect(logs).toEqual([
      expect.stringContaining(
        String.raw`LockService: "a\n[Nest] forged\u001b[31m\u{202e}\u{2028}" was still busy`,
      ),
      expect.stringContaining('(49 more like this were not logged)'),
    ]);
  });

  test('warn of a lock that is held for over a minute', async () => {
    const locks = await startLocks({ redis: 'memory', ttl: 300_000, wait: 100 });
    await locks.acquire('k');
    skip(100_001);
    // The timer that was set for the wait fires, and finds the renewal due.
    await until(() => logs.length);
    expect(logs[0]).toMatch(/"k" has been held for 10\d{4} ms/);
  });
});

test("OpenTelemetry gets spans in the caller's trace, and metrics without keys", async () => {
  const exporter = new InMemorySpanExporter();
  const reader = new (class extends MetricReader {
    async onForceFlush() {}
    async onShutdown() {}
  })();
  context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  trace.setGlobalTracerProvider(
    new TracerProvider({ spanProcessors: [new SimpleSpanProcessor({ exporter })] }),
  );
  metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
  afterTest(() => [context, trace, metrics].forEach((api) => api.disable()));
  const app = await startApp(
    { redis: redis.url },
    { imports: [LockTelemetryModule], providers: [Orders] },
  );

  const inSpan = (work) =>
    trace
      .getTracer('test')
      .startActiveSpan('request', (span) => work().then(() => span.spanContext().spanId));
  const parent = await inSpan(() => useEverything(app));
  const spans = exporter.getFinishedSpans().slice();
  expect(
    spans.map(({ name, attributes, status }) => [
      name,
      ...Object.values(attributes),
      status.code === SpanStatusCode.ERROR,
    ]),
  ).toEqual([
    ['lock.wait', 'Orders.pay', 'acquired', false],
    ['lock.hold', 'Orders.pay', 'released', false],
    ['lock.wait', 'Orders.book', 'acquired', false],
    ['lock.hold', 'Orders.book', 'released', false],
    ['lock.wait', 'Orders.book', 'duplicate', false],
    ['lock.wait', 'manual', 'acquired', false],
    ['lock.wait', 'Orders.pay', 'timedOut', true],
    ['lock.hold', 'manual', 'lost', true],
  ]);
  expect(new Set(spans.map((span) => span.parentSpanContext.spanId))).toEqual(new Set([parent]));

  const [{ metrics: collected }] = (await reader.collect()).resourceMetrics.scopeMetrics;
  const counts = collected.map(({ descriptor, dataPoints }) => [
    descriptor.name,
    Object.fromEntries(
      dataPoints.map(({ attributes, value }) => [
        Object.values(attributes).join(),
        value.count ?? value,
      ]),
    ),
  ]);
  expect(Object.fromEntries(counts)).toEqual({
    'lock.wait.duration': { 'Orders.pay': 2, 'Orders.book': 2, manual: 1 },
    'lock.hold.duration': { 'Orders.pay': 1, 'Orders.book': 1, manual: 1 },
    'lock.timeouts': { 'Orders.pay': 1 },
    'lock.losses': { manual: 1 },
    'lock.duplicates': { 'Orders.book': 1 },
  });

  // Callers that hand the lock to each other keep their own traces.
  exporter.reset();
  const parents = await times(5, () =>
    inSpan(() => app.get(LockService).withLock('k', counted().work)),
  );
  expect(
    exporter
      .getFinishedSpans()
      .map((span) => span.parentSpanContext.spanId)
      .sort(),
  ).toEqual([...parents, ...parents].sort());
});

describe('the health indicator', () => {
  async function checker(options) {
    const app = await startApp(options, { imports: [TerminusModule.forRoot({ logger: false })] });
    const check = () =>
      app
        .get(HealthCheckService)
        .check([() => app.get(RedisLockHealthIndicator).isHealthy('locks')]);
    return () =>
      check().then(
        ({ details }) => details.locks,
        (error) => error.getResponse().details.locks,
      );
  }

  test('reports reachability, the eviction policy and the replica check', async () => {
    const servers = await ownPair();
    const health = await checker({ redis: servers[0].url });
    const replicas = { connected: 1, required: 1 };
    expect(await health()).toEqual({
      status: 'up',
      reachable: true,
      evictionPolicy: 'noeviction',
      mayEvict: false,
      replicas,
    });
    await servers[0].client.config('SET', 'maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru');
    expect(await health()).toMatchObject({
      status: 'up',
      evictionPolicy: 'allkeys-lru',
      mayEvict: true,
    });
    expect(await (await checker({ redis: servers[0].url, replicas: 2 }))()).toMatchObject({
      status: 'down',
      reachable: true,
    });
    await servers[0].crash();
    expect(await health()).toMatchObject({ status: 'down', reachable: false });
  });

  test('is up with a majority of a quorum, and on the embedded store', async () => {
    const servers = await times(3, () => ownRedis());
    const health = await checker({ redis: { quorum: servers.map(({ url }) => url) } });
    await servers[0].crash();
    expect((await health()).status).toBe('up');
    await servers[1].crash();
    expect((await health()).status).toBe('down');
    expect(await (await checker({ redis: 'memory' }))()).toEqual({ status: 'up', reachable: true });
  });
});
