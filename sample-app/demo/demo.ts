import { join } from 'node:path';
import { ClientTCP } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { killAll, Remote } from '../../tools/processes.js';
import { redisBinary } from '../../tools/redis-binary.js';
import { RedisServer } from '../../tools/redis-server.js';
import { HOST } from '../listen.js';
import { INITIAL_STOCK, type Order } from '../shop.service.js';
import type { ReplicaApi } from './replica.js';

const CUSTOMERS = 30;
const PAYMENTS = 20;
const COPIES = 3;
const CENTS = 100;

async function startRedis(): Promise<RedisServer | undefined> {
  try {
    redisBinary();
  } catch (error) {
    console.log(`${(error as Error).message}\nRunning one process on the embedded store instead.`);
    return undefined;
  }
  console.log('Running three processes of the sample app on one Redis.');
  return RedisServer.start();
}

const redis = await startRedis();
const replicas = await Promise.all(
  Array.from({ length: redis ? 3 : 1 }, async () => {
    const replica = new Remote<ReplicaApi>(join(import.meta.dirname, 'replica.ts'));
    const { port, messagePort } = await replica.call('start', redis?.url ?? '');
    return {
      url: `http://${HOST}:${port}`,
      messages: new ClientTCP({ host: HOST, port: messagePort }),
    };
  }),
);

/** Sends each of `count` things several times at once, each copy to the next replica. */
function burst<T>(
  count: number,
  send: (replica: (typeof replicas)[number], index: number) => Promise<T>,
): Promise<T[]> {
  return Promise.all(
    Array.from({ length: count * COPIES }, (_, turn) =>
      send(
        replicas[turn % replicas.length] as (typeof replicas)[number],
        Math.floor(turn / COPIES),
      ),
    ),
  );
}

async function read<T>(path: string): Promise<T> {
  return (await (await fetch(`${replicas[0]?.url}/${path}`)).json()) as T;
}

async function run(name: string, path: string): Promise<Record<string, number>> {
  const answers = await burst(CUSTOMERS, async ({ url }, customer) => {
    const response = await fetch(`${url}/${path}products/${name}/orders`, {
      method: 'POST',
      headers: { 'Idempotency-Key': `${name}-${customer}` },
    });
    return { customer, ...((await response.json()) as Partial<Order>) };
  });
  await burst(PAYMENTS, ({ messages }, index) => {
    const payment = { messageId: `${name}-${index}`, account: name, cents: CENTS };
    return lastValueFrom(messages.send(`${path}payment.received`, payment), { defaultValue: null });
  });
  const orders = new Map(
    answers.flatMap(({ orderId, customer }) => (orderId ? [[orderId, customer]] : [])),
  );
  return {
    'mugs sold': orders.size,
    'stock left': (await read<{ stock: number }>(`products/${name}`)).stock,
    'orders made twice': orders.size - new Set(orders.values()).size,
    'cents credited': (await read<{ cents: number }>(`accounts/${name}`)).cents,
  };
}

console.log(
  `${CUSTOMERS} customers want one of ${INITIAL_STOCK} mugs, and ${PAYMENTS} payments of ${CENTS} ` +
    `cents come in. Each request and message arrives ${COPIES} times.`,
);
try {
  const right = {
    'mugs sold': INITIAL_STOCK,
    'stock left': 0,
    'orders made twice': 0,
    'cents credited': PAYMENTS * CENTS,
  };
  const without = await run('plain', 'unguarded/');
  const guarded = await run('guarded', '');
  console.table({
    'without decorators': without,
    'with decorators': guarded,
    'right answer': right,
  });
  const exact = Object.entries(right).every(([figure, value]) => guarded[figure] === value);
  console.log(exact ? 'The guarded run is exact.' : 'The guarded run is WRONG.');
  process.exitCode = exact ? 0 : 1;
} finally {
  for (const { messages } of replicas) messages.close();
  await killAll();
  await redis?.stop();
}
