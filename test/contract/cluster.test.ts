import { Cluster } from 'ioredis';
import { RedisCluster } from '../../tools/topologies.js';
import { contractSuite } from './suite.js';

let cluster;
beforeAll(async () => (cluster = await RedisCluster.start()));
afterAll(() => cluster.stop());

contractSuite(() => new Cluster(cluster.seeds, { lazyConnect: true }));
