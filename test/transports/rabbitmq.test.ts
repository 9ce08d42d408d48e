import { randomUUID } from 'node:crypto';
import { Nack, RabbitMQModule, RabbitSubscribe } from '@golevelup/nestjs-rabbitmq';
import { Controller, UseInterceptors } from '@nestjs/common';
import { Ctx, EventPattern, Payload, Transport } from '@nestjs/microservices';
import { LockService, ProcessOnce, WithLock } from 'nestjs-redis-lock';
import { filter, firstValueFrom, skip, tap } from 'rxjs';
import {
  afterTest,
  compile,
  held,
  logs,
  proxyTo,
  sharedRedis,
  startApp,
  startProcess,
  until,
} from '../support/app.js';
import { startRabbit } from '../support/rabbitmq-server.js';

const redis = sharedRedis();
let rabbit, queue, queueOptions, runs;
beforeAll(async () => (rabbit = await startRabbit()), 120_000);
afterAll(() => rabbit?.stop());

beforeEach(async () => {
  [queue, runs] = [randomUUID(), []];
  queueOptions = { durable: true, deadLetterExchange: '', deadLetterRoutingKey: `${queue}.dead` };
  await rabbit.channel.assertQueue(queue, queueOptions);
  await rabbit.channel.assertQueue(`${queue}.dead`);
});

const send = (body, messageId) =>
  rabbit.channel.sendToQueue(queue, Buffer.from(JSON.stringify(body)), { messageId });
const depth = async (name) => (await rabbit.channel.checkQueue(name)).messageCount;

/** With prefetch 1, a last message gets through only if all before it were settled. */
async function drained(publish) {
  publish({ text: 'last' }, 'last');
  await until(() => runs.includes('last'));
  return { runs: runs.slice(0, -1), dead: await depth(`${queue}.dead`) };
}

describe("Nest's transport", () => {
  const ack = (context) => context.getChannelRef().ack(context.getMessage());
  const nack = (context) => context.getChannelRef().nack(context.getMessage(), false, true);
  let settle;
  beforeEach(() => (settle = ack));

  @Controller()
  class Consumer {
    @EventPattern('paid')
    @ProcessOnce()
    @WithLock('account')
    async paid(@Payload() { text }, @Ctx() context) {
      runs.push(text);
      await settle(context);
    }

    @EventPattern('intercepted')
    @UseInterceptors({
      intercept: (context, next) =>
        next.handle().pipe(tap(() => ack(context.switchToRpc().getContext()))),
    })
    @ProcessOnce()
    async intercepted(@Payload() { text }) {
      runs.push(text);
    }

    @EventPattern('optional')
    @WithLock('busy', { ifBusy: 'skip' })
    async optional() {}
  }

  const options = (noAck = false) => ({
    urls: [rabbit.url],
    queue,
    queueOptions,
    noAck,
    prefetchCount: 1,
  });
  const publish = (data, messageId, pattern = 'paid') => send({ pattern, data }, messageId);

  async function consume(lockOptions, noAck) {
    const module = await compile({ redis: redis.url, ...lockOptions }, { controllers: [Consumer] });
    const app = module.createNestMicroservice({
      transport: Transport.RMQ,
      options: options(noAck),
    });
    afterTest(() => app.close());
    await app.listen();
    return app;
  }

  test.each(['paid', 'intercepted'])(
    'a duplicate is acked once, and the queue moves on: %s',
    async (pattern) => {
      for (const text of ['a', 'a', 'b']) publish({ text }, text, pattern);
      publish({ text: 'b again', messageId: 'b' }, 'other', pattern);
      const app = await consume();
      expect(await drained(publish)).toEqual({ runs: ['a', 'b'], dead: 0 });
      expect(logs).toEqual([]);
      await until(() => redis.client.exists('message:test.Consumer.paid:last'));
      await app.close();
      expect(await depth(queue)).toBe(0);
    },
  );

  test('with automatic acks a duplicate is not acked, which would close the channel', async () => {
    settle = () => {};
    await consume({}, true);
    publish({ text: 'a' }, 'a');
    await until(() => runs.length);
    publish({ text: 'a' }, 'a');
    await until(async () => (await depth(queue)) === 0);
    expect(await drained(publish)).toEqual({ runs: ['a'], dead: 0 });
    expect(logs).toEqual([]);
  });

  test.each([
    ['nacks', nack],
    ['rejects', (context) => context.getChannelRef().reject(context.getMessage(), true)],
    ['nacks all', (context) => context.getChannelRef().nackAll(true)],
    ['nacks after it has returned', (context) => void setTimeout(() => nack(context), 50)],
  ])('a run that %s has failed, and the redelivery runs', async (_, fail) => {
    settle = (context) => (runs.length === 1 ? fail(context) : ack(context));
    await consume();
    publish({ text: 'a' }, 'a');
    publish({ text: 'a' }, 'a');
    expect(await drained(publish)).toEqual({ runs: ['a', 'a'], dead: 0 });
  });

  test('a consumer killed mid-message is redelivered and processed', async () => {
    const dying = await startProcess('consumer', redis.url, options());
    publish({ text: 'a' }, 'a');
    await until(() => dying.notes.includes('working'));
    await consume({ wait: 100 });
    await dying.kill();
    await until(() => runs.length);
    expect(await drained(publish)).toEqual({ runs: ['a'], dead: 0 });
  });

  test('work whose ack finds the channel closed is not done again', async () => {
    const handler = held();
    settle = async (context) => {
      if (runs.length === 1) await handler.work(context);
      ack(context);
    };
    await consume();
    publish({ text: 'a' }, 'a');
    await (await handler.started).getChannelRef().close();
    handler.finish();
    await consume();
    expect(await drained(publish)).toEqual({ runs: ['a'], dead: 0 });
  });

  test.each(['busy', 'unavailable'])(
    'a %s lock neither strands nor drops a message',
    async (fault) => {
      const proxy = await proxyTo(redis);
      proxy.refuse = fault === 'unavailable';
      await redis.client.set('lock:account', 'foreign');
      const { events$ } = (await consume({ redis: proxy.url, wait: 0 })).get(LockService);
      const refusals = events$.pipe(
        filter(({ type }) => type === (fault === 'busy' ? 'timedOut' : fault)),
      );
      publish({ text: 'a' }, 'a');
      await firstValueFrom(refusals.pipe(skip(2)));
      proxy.heal();
      await redis.client.del('lock:account');
      expect(await drained(publish)).toEqual({ runs: ['a'], dead: 0 });
    },
  );

  test('a message with no id goes to the dead letters, and a skipped one is acked', async () => {
    await (await consume()).get(LockService).acquire('busy');
    publish({ text: 'no id' });
    publish({}, 'skipped', 'optional');
    expect((await drained(publish)).runs).toEqual([]);
    await until(async () => (await depth(`${queue}.dead`)) === 1);
  });
});

describe('@golevelup/nestjs-rabbitmq', () => {
  async function consume(answer = () => {}) {
    class Subscriber {
      // With this behaviour a thrown error would drop the message.
      @RabbitSubscribe({ queue, queueOptions, errorBehavior: 'ACK' })
      @ProcessOnce()
      @WithLock('account', { wait: 0 })
      async paid({ text }) {
        runs.push(text);
        return answer();
      }
    }
    const imports = [
      RabbitMQModule.forRoot({ uri: rabbit.url, prefetchCount: 1, enableDirectReplyTo: false }),
    ];
    await startApp({ redis: redis.url }, { imports, providers: [Subscriber] });
  }

  test('a returned Nack is a failure, and a duplicate is acked', async () => {
    await consume(() => (runs.length === 1 ? new Nack(true) : undefined));
    send({ text: 'a' }, 'a');
    send({ text: 'a' }, 'a');
    expect(await drained(send)).toEqual({ runs: ['a', 'a'], dead: 0 });
  });

  test('a busy lock requeues the message, and one with no id goes to the dead letters', async () => {
    await redis.client.set('lock:account', 'foreign');
    await consume();
    send({ text: 'a' }, 'a');
    await until(() => logs.some((line) => line.includes('still busy')));
    await redis.client.del('lock:account');
    send({ text: 'no id' });
    expect((await drained(send)).runs).toEqual(['a']);
    await until(async () => (await depth(`${queue}.dead`)) === 1);
    expect(logs).toContainEqual(expect.stringContaining('LOCK_KEY: Subscriber.paid'));
  });
});
