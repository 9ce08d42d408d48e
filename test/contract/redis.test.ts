import { sharedRedis } from '../support/app.js';
import { contractSuite } from './suite.js';

const redis = sharedRedis();

contractSuite(() => redis.url);
