import type { RedisOptions } from 'ioredis';
import type { Operation } from './batch.js';
import { Server, type ServerOptions } from './server.js';

/** Knows which server has a key. */
export interface Topology {
  submit(operation: Operation): void;
  servers(): Promise<Server[]>;
  close(): void;
}

/** One primary, at a fixed address or found through Sentinel. */
export function singlePrimary(redisOptions: RedisOptions, options: ServerOptions): Topology {
  const server = new Server(redisOptions, options);
  return {
    submit: (operation) => server.submit(operation),
    servers: async () => [server],
    close: () => server.close(),
  };
}
