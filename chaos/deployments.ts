import { setTimeout as sleep } from 'node:timers/promises';
import type { FaultProxy } from '../tools/proxy.js';
import type { RedisServer } from '../tools/redis-server.js';
import { RedisCluster, SentinelGroup, startIndependent, stopAll } from '../tools/topologies.js';
import { until } from '../tools/wait.js';
import type { Access } from './subjects.js';

export const TOPOLOGIES = ['single', 'sentinel', 'cluster', 'quorum'] as const;
export type Topology = (typeof TOPOLOGIES)[number];

const HOST = '127.0.0.1';
const KEYS = ['lock:register0', 'lock:register1', 'lock:register2', 'lock:permits', 'lock:long'];

export type Pick = <T>(choices: readonly T[]) => T;

export interface Deployment {
  servers: RedisServer[];
  /** `proxies` has one for each of `servers`. */
  access(proxies: FaultProxy[]): Access;
  /** A primary that the workers use, then its replica if it has one. */
  target(pick: Pick): Promise<[RedisServer, RedisServer?]>;
  /** Faults that only this topology has. */
  faults: Record<string, (pick: Pick) => Promise<void>>;
  /** Waits until it could take the next fault. */
  settled(): Promise<unknown>;
  stop(): Promise<void>;
}

function natMap(
  servers: RedisServer[],
  proxies: FaultProxy[],
): Record<string, { host: string; port: number }> {
  return Object.fromEntries(
    proxies.map(({ port }, index) => [`${HOST}:${servers[index]?.port}`, { host: HOST, port }]),
  );
}

function failovers(
  target: (pick: Pick) => Promise<[RedisServer, RedisServer]>,
): Deployment['faults'] {
  const promoted = (replica: RedisServer): Promise<unknown> =>
    until(async () => (await replica.info('role')) === 'master', 60_000);
  return {
    // The replica misses the primary's last writes, as it does when its link is slow.
    async 'failover to a lagging replica'(pick) {
      const [primary, replica] = await target(pick);
      replica.pause();
      await primary.client.call('CLIENT', 'KILL', 'TYPE', 'replica');
      await sleep(400);
      await primary.crash();
      replica.resume();
      await promoted(replica);
      await primary.boot();
    },
    // The old primary wakes up, and for a while takes itself for the primary still.
    async 'failover from a frozen primary'(pick) {
      const [primary, replica] = await target(pick);
      primary.pause();
      await promoted(replica);
      primary.resume();
    },
  };
}

export async function deploy(topology: Topology): Promise<Deployment> {
  if (topology === 'sentinel') {
    const group = await SentinelGroup.start();
    const target = (): Promise<[RedisServer, RedisServer]> => group.settled();
    return {
      servers: group.nodes,
      access: (proxies) => ({ server: { ...group.options, natMap: natMap(group.nodes, proxies) } }),
      target,
      faults: failovers(target),
      settled: target,
      stop: () => group.stop(),
    };
  }
  if (topology === 'cluster') {
    const cluster = await RedisCluster.start();
    const target = (pick: Pick): Promise<[RedisServer, RedisServer]> =>
      cluster.serversOf(pick(KEYS));
    return {
      servers: cluster.nodes,
      access: (proxies) => ({
        seeds: proxies.map(({ url }) => url),
        natMap: natMap(cluster.nodes, proxies),
      }),
      target,
      faults: {
        ...failovers(target),
        'move a slot': (pick) => cluster.moveSlot(pick(KEYS), () => sleep(pick([0, 100, 700]))),
      },
      settled: () => cluster.settled(),
      stop: () => cluster.stop(),
    };
  }
  const servers = await startIndependent(topology === 'quorum' ? 3 : 1);
  return {
    servers,
    access: (proxies) =>
      topology === 'quorum'
        ? { quorum: proxies.map(({ url }) => url) }
        : { server: { host: HOST, port: proxies[0]?.port } },
    target: async (pick) => [pick(servers)],
    faults: {},
    settled: async () => {},
    stop: () => stopAll(servers),
  };
}
