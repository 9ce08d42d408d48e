import { contractSuite } from './suite.js';

contractSuite(() => 'memory');
