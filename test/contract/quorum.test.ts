import { startIndependent, stopAll } from '../../tools/topologies.js';
import { contractSuite } from './suite.js';

let servers;
beforeAll(async () => (servers = await startIndependent(3)));
afterAll(() => stopAll(servers));

contractSuite(() => ({ quorum: servers.map(({ url }) => url) }), { exclusiveOnly: true });
