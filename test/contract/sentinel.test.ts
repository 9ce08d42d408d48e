import { SentinelGroup } from '../../tools/topologies.js';
import { contractSuite } from './suite.js';

let group;
beforeAll(async () => (group = await SentinelGroup.start()));
afterAll(() => group.stop());

contractSuite(() => group.options);
