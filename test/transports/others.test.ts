import { once } from 'node:events';
import { ApolloDriver } from '@nestjs/apollo';
import { Inject } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Args, GraphQLModule, Mutation, Query, ResolveField, Resolver } from '@nestjs/graphql';
import { WsAdapter } from '@nestjs/platform-ws';
import {
  ConnectedSocket,
  MessageBody,
  SubscribeMessage,
  WebSocketGateway,
} from '@nestjs/websockets';
import { LockService, ProcessOnce, WithLock } from 'nestjs-redis-lock';
import {
  afterTest,
  counted,
  logs,
  sharedRedis,
  startApp,
  startHttp,
  times,
} from '../support/app.js';

const redis = sharedRedis();

test('@OnEvent listeners are guarded, keep no result, and have their errors logged', async () => {
  const [single, locked] = [counted(), counted()];
  class Listeners {
    @OnEvent('paid') @ProcessOnce() async receipt(_event) {
      return single.work();
    }
    @WithLock('k') @OnEvent('paid') async stock(_event) {
      return locked.work();
    }
  }
  const app = await startApp(
    { redis: redis.url },
    { imports: [EventEmitterModule.forRoot()], providers: [Listeners] },
  );
  await times(5, () => app.get(EventEmitter2).emitAsync('paid', { messageId: 'm' }));
  expect([single.runs, locked.runs, locked.most, logs]).toEqual([1, 5, 1, []]);
  expect(await redis.client.get('message:test.Listeners.receipt:m')).toBe('processed');
  await app.get(EventEmitter2).emitAsync('paid', { id: 1 });
  expect(logs).toEqual([expect.stringContaining('Listeners.receipt: @ProcessOnce() found no id')]);
});

test('GraphQL resolvers are guarded, and errors arrive with their code', async () => {
  const seen = counted();
  @Resolver('Account')
  class Accounts {
    @Inject(LockService) locks;
    @Mutation('pay') @ProcessOnce() async pay(@Args('messageId') _id) {
      return seen.work();
    }
    @Query('locked') @WithLock('secret-key', { wait: 0 }) async locked() {}
    @Query('service') service() {
      return this.locks.acquire('secret-key', { wait: 0 });
    }
    @Query('account') account() {
      return {};
    }
    @ResolveField('balance') @WithLock('secret-key', { wait: 0 }) async balance() {}
  }
  const typeDefs = `
    type Account { balance: Int }
    type Query { locked: Int, service: Int, account: Account }
    type Mutation { pay(messageId: String): Int }`;
  const imports = [GraphQLModule.forRoot({ driver: ApolloDriver, typeDefs })];
  const { url, locks } = await startHttp({ redis: redis.url }, { imports, providers: [Accounts] });
  const ask = async (query, authorization = 'ann') => {
    const headers = { 'Content-Type': 'application/json', authorization };
    return (
      await fetch(`${url}/graphql`, { method: 'POST', headers, body: JSON.stringify({ query }) })
    ).json();
  };

  const pay = 'mutation { pay(messageId: "m") }';
  expect(await times(3, () => ask(pay))).toEqual(Array(3).fill({ data: { pay: 1 } }));
  expect((await ask(pay, 'bob')).errors[0].extensions.code).toBe('ALREADY_PROCESSED');
  await locks.acquire('secret-key');
  const { errors } = await ask('{ locked service account { balance } }');
  expect(errors.map(({ extensions }) => extensions.code)).toEqual(Array(3).fill('LOCK_TIMEOUT'));
  expect(JSON.stringify(errors)).not.toContain('secret-key');
});

test('gateway handlers are guarded, and errors arrive with their code', async () => {
  const seen = counted();
  @WebSocketGateway()
  class Gateway {
    @Inject(LockService) locks;
    @SubscribeMessage('plain') @ProcessOnce() async plain(_client, _data) {
      return { run: await seen.work() };
    }
    @SubscribeMessage('picked') @ProcessOnce() async picked(
      @MessageBody() _id,
      @ConnectedSocket() _client,
    ) {
      return { run: await seen.work() };
    }
    @SubscribeMessage('locked') @WithLock('secret-key', { wait: 0 }) async locked() {}
    @SubscribeMessage('service') service() {
      return this.locks.acquire('secret-key', { wait: 0 });
    }
  }
  const prepare = (app) => app.useWebSocketAdapter(new WsAdapter(app));
  const { url, locks } = await startHttp(
    { redis: redis.url },
    { providers: [Gateway] },
    { prepare },
  );
  const socket = new WebSocket(url.replace('http', 'ws'));
  afterTest(() => socket.close());
  await once(socket, 'open');
  const ask = async (event, data) => {
    socket.send(JSON.stringify({ event, data }));
    return JSON.parse((await once(socket, 'message'))[0].data);
  };

  const message = { messageId: 'm' };
  const answers = [
    await ask('plain', message),
    await ask('plain', message),
    await ask('picked', 7),
    await ask('picked', 7),
  ];
  expect(answers.map(({ run }) => run)).toEqual([1, 1, 2, 2]);
  await locks.acquire('secret-key');
  for (const event of ['locked', 'service']) {
    const answer = await ask(event, {});
    expect(answer).toMatchObject({ event: 'exception', data: { code: 'LOCK_TIMEOUT' } });
    expect(JSON.stringify(answer)).not.toContain('secret-key');
  }
});
