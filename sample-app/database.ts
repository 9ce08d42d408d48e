import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable, type OnApplicationShutdown } from '@nestjs/common';
import { ConfigService } from '@nestjs/config';
import { Redis } from 'ioredis';

const LATENCY = 5;

/** Stands in for the shop's database: numbers by name, shared by the replicas, and a little slow. */
@Injectable()
export class Database implements OnApplicationShutdown {
  readonly #rows: Redis | Map<string, number>;

  constructor(config: ConfigService) {
    const url = config.get<string>('REDIS_URL');
    this.#rows = url ? new Redis(url) : new Map();
  }

  async read(name: string, initial = 0): Promise<number> {
    const value = await this.#rows.get(`shop:${name}`);
    await sleep(LATENCY);
    return Number(value ?? initial);
  }

  async write(name: string, value: number): Promise<void> {
    await this.#rows.set(`shop:${name}`, value);
  }

  onApplicationShutdown(): void {
    if (this.#rows instanceof Redis) this.#rows.disconnect();
  }
}
