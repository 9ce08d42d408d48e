import { type ChildProcess, spawn } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { kill, owned } from './processes.js';
import { redisBinary } from './redis-binary.js';
import { freePort, until } from './wait.js';

/** A Redis of our own, on a free loopback port. */
export class RedisServer {
  readonly dir = mkdtempSync(join(tmpdir(), 'redis-lock-'));
  /** For looking at the server and steering it. */
  readonly client: Redis;
  #child!: ChildProcess;

  private constructor(
    readonly port: number,
    private readonly flags: string[],
  ) {
    const options = { lazyConnect: true, retryStrategy: () => 20, disconnectTimeout: 0 };
    this.client = new Redis(port, '127.0.0.1', options).on('error', () => {});
  }

  /** @param config Lines of redis.conf. */
  static async start(config: string[] = [], flags: string[] = []): Promise<RedisServer> {
    for (let attempt = 1; ; attempt++) {
      const server = new RedisServer(await freePort(), flags);
      const base = [`port ${server.port}`, 'bind 127.0.0.1', `dir ${server.dir}`];
      if (!flags.includes('--sentinel')) base.push('save ""', 'repl-diskless-sync-delay 0');
      writeFileSync(join(server.dir, 'redis.conf'), [...base, ...config, ''].join('\n'));
      try {
        await server.boot();
        return server;
      } catch (error) {
        await server.stop();
        // Another process may have taken the port meanwhile.
        if (attempt === 3) throw error;
      }
    }
  }

  get url(): string {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** Starts it again after `crash`, with what it had on disk. */
  async boot(): Promise<void> {
    const { path, env } = redisBinary();
    const child = owned(spawn(path, [join(this.dir, 'redis.conf'), ...this.flags], { env }));
    this.#child = child;
    let log = '';
    const collect = (chunk: Buffer): unknown => (log = (log + chunk.toString()).slice(-20_000));
    child.stdout.on('data', collect);
    child.stderr.on('data', collect);
    await until(() => child.exitCode !== null || /Ready to accept|Sentinel ID/.test(log));
    if (child.exitCode !== null) throw new Error(`Redis did not start:\n${log}`);
  }

  crash(): Promise<void> {
    return kill(this.#child);
  }

  async restart(): Promise<void> {
    await this.crash();
    await this.boot();
  }

  /** A server that was a replica once has a snapshot on disk, even with saving off. */
  async restartEmpty(): Promise<void> {
    await this.crash();
    rmSync(join(this.dir, 'dump.rdb'), { force: true });
    await this.boot();
  }

  pause(): void {
    this.#child.kill('SIGSTOP');
  }

  resume(): void {
    this.#child.kill('SIGCONT');
  }

  async info(field: string): Promise<string | undefined> {
    return new RegExp(`^${field}:(.*)\\r`, 'm').exec(await this.client.info('everything'))?.[1];
  }

  async stop(): Promise<void> {
    this.client.disconnect();
    await this.crash();
    rmSync(this.dir, { recursive: true, force: true });
  }
}
