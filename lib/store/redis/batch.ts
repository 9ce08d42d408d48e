import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { OWN_PREFIX } from '../../keys.js';
import type { LockHolder, StoreError } from '../store.js';
import { type Reply, Tag, Verb } from './script.js';

/** One step of the script, and its way back to the caller. */
export interface Operation {
  readonly verb: Verb;
  /** With the prefix. */
  readonly key: string;
  readonly id: string;
  readonly permits: number;
  readonly ttl: number;
  /** How long what it writes is to live. */
  readonly ms: number;
  readonly turns: number;
  /** When a caller that wants a place in the queue arrived; otherwise -1. */
  readonly since: number;
  readonly text: string | undefined;
  /** The hash tag that puts the module's own keys in this key's Cluster slot; otherwise ''. */
  readonly tag: string;
  /** How it travels: in a batch; by itself; or, in a moving slot, with its one key. */
  route: 'batch' | 'single' | 'moving' | 'asking';
  redirects: number;
  /** Redis has refused it for lack of memory. */
  memoryFull: boolean;
  resolve(reply: Reply): void;
  reject(error: StoreError): void;
}

/** Spells this process's tokens, keys and channels, and batches as the script takes them. */
export class Wire {
  /** The highest fence known here. Redis never goes below it, even with its data and clock reset. */
  fence = 0;
  readonly prefix: string;
  readonly #own: string;
  readonly #process = randomBytes(9).toString('base64url');
  readonly #tokenStart = `held:${this.#process}:`;
  readonly #tokenEnd: string;

  constructor(prefix: string, name: string | undefined) {
    this.prefix = prefix;
    this.#own = prefix + OWN_PREFIX;
    this.#tokenEnd = `:${process.pid}:${hostname().replaceAll(':', '-')}:${name ?? ''}`;
  }

  channelPrefix(tag: string): string {
    return `${this.#own}${tag}wake:`;
  }

  channel(tag: string): string {
    return this.channelPrefix(tag) + this.#process;
  }

  /** The arguments of `EVAL`, with `script` first. All operations must have the same tag. */
  encode(script: string, operations: Operation[], listens: boolean): string[] {
    const { tag, key, route } = operations[0] as Operation;
    const own = this.#own + tag;
    const args = [script, ''];
    if (route === 'moving' || route === 'asking') {
      args.push(key);
    } else {
      args.push(`${own}fence`);
      for (const operation of operations) args.push(operation.key);
      for (const operation of operations) args.push(`${own}queue:${operation.key}`);
      for (const operation of operations) {
        if (operation.permits > 1) args.push(`${own}holders:${operation.key}`);
      }
    }
    args[1] = String(args.length - 2);

    const now = performance.now();
    let list = '';
    for (const { verb, id, permits, ms, turns, since } of operations) {
      // A place whose process cannot be woken would only be passed over.
      const waited = since >= 0 && listens ? Math.round((now - since) * 1000) : -1;
      list += `${list ? ',' : '['}${verb},"${id}:${permits}",${permits},"${ms}",${turns},${waited}`;
    }
    args.push(this.#tokenStart, this.#tokenEnd, this.channelPrefix(tag));
    args.push(tag ? 'SPUBLISH' : 'PUBLISH', String(this.fence), `${list}]`);
    for (const { text } of operations) if (text !== undefined) args.push(text);
    return args;
  }
}

export function holderOf(token: string): LockHolder | null {
  const [, pid, host, name] = /^held:(?:[^:]+:){3}(\d+):([^:]*):(.*)$/s.exec(token) ?? [];
  return host === undefined ? null : { name: name || undefined, host, pid: Number(pid) };
}

/** Whether the reply reports a write that must survive a failover. */
export function needsReplica({ verb }: Operation, reply?: Reply): boolean {
  if (verb === Verb.record) return true;
  if (verb > Verb.renew) return false;
  return (
    reply === undefined || (typeof reply === 'number' ? reply > 0 : reply[0] === Tag.contended)
  );
}
