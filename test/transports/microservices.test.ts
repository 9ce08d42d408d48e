import { Controller, Inject } from '@nestjs/common';
import {
  ClientProxyFactory,
  Ctx,
  EventPattern,
  MessagePattern,
  Payload,
  Transport,
} from '@nestjs/microservices';
import { LockService, ProcessOnce, WithLock } from 'nestjs-redis-lock';
import { lastValueFrom, Observable, of, toArray } from 'rxjs';
import { freePort } from '../../tools/wait.js';
import { afterTest, compile, failure, logs, sharedRedis, times, until } from '../support/app.js';

const redis = sharedRedis();

@Controller()
class Handlers {
  @Inject(LockService) locks;
  runs = 0;

  @MessagePattern('charge') @ProcessOnce() async charge(@Payload() _data, @Ctx() _context) {
    return { run: ++this.runs };
  }
  @MessagePattern('list') @ProcessOnce() list(_data): Observable<number> {
    return of(++this.runs, 'end');
  }
  @EventPattern('created') @ProcessOnce() async created(_data) {
    return { secret: ++this.runs };
  }
  @MessagePattern('locked') @WithLock('secret-key', { wait: 0 }) async locked() {}
  @MessagePattern('service') service() {
    return this.locks.acquire('secret-key', { wait: 0 });
  }
}

describe.each([
  ['TCP', 'pure'],
  ['TCP', 'hybrid'],
  ['REDIS', 'pure'],
  ['REDIS', 'hybrid'],
])('%s, %s', (name, kind) => {
  let client, handlers, send;
  beforeEach(async () => {
    const transport = {
      transport: Transport[name],
      options: { host: '127.0.0.1', port: name === 'TCP' ? await freePort() : redis.port },
    };
    const module = await compile({ redis: redis.url }, { controllers: [Handlers] });
    const app =
      kind === 'pure' ? module.createNestMicroservice(transport) : module.createNestApplication();
    afterTest(() => app.close());
    if (kind === 'pure') {
      await app.listen();
    } else {
      app.connectMicroservice(transport);
      await (await app.init()).startAllMicroservices();
    }
    [client, handlers] = [ClientProxyFactory.create(transport), app.get(Handlers)];
    afterTest(() => client.close());
    send = (pattern, data) => lastValueFrom(client.send(pattern, data).pipe(toArray()));
  });

  test('@MessagePattern replays', async () => {
    expect(await times(5, () => send('charge', { messageId: 'm' }))).toEqual(
      Array(5).fill([{ run: 1 }]),
    );
    expect([await send('charge', 7), await send('charge', '7')]).toEqual([
      [{ run: 2 }],
      [{ run: 2 }],
    ]);
    expect([await send('list', 'm'), await send('list', 'm')]).toEqual([
      [3, 'end'],
      [3, 'end'],
    ]);
  });

  test('@EventPattern skips, and keeps no result', async () => {
    let duplicates = 0;
    handlers.locks.events$.subscribe(({ type }) => (duplicates += Number(type === 'duplicate')));
    await times(3, () =>
      lastValueFrom(client.emit('created', { messageId: 'm' }), { defaultValue: null }),
    );
    await until(() => duplicates === 2);
    expect([handlers.runs, logs]).toEqual([1, []]);
    expect(await redis.client.get('message:test.Handlers.created:m')).toBe('processed');
  });

  test('errors arrive with their code and without the key; for events they are logged', async () => {
    await handlers.locks.acquire('secret-key');
    const errors = await Promise.all(
      ['locked', 'service', 'charge'].map((pattern) => failure(send(pattern, {}))),
    );
    expect(errors.map(({ code }) => code)).toEqual(['LOCK_TIMEOUT', 'LOCK_TIMEOUT', 'LOCK_KEY']);
    expect(JSON.stringify(errors)).not.toContain('secret-key');
    client.emit('created', { id: 1 });
    await until(() =>
      logs.some((line) => line.includes('Handlers.created: @ProcessOnce() found no id')),
    );
  });
});
