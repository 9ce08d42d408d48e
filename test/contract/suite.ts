import { randomUUID } from 'node:crypto';
import { startLocks } from '../support/app.js';
import { lockSuite } from './locks.js';
import { nestingSuite } from './nesting.js';
import { onceSuite } from './once.js';
import { sharingSuite } from './sharing.js';

/**
 * The promises that every store keeps. `pair()` gives two replicas with keys of their own; on the
 * embedded store, which serves one process, both are the same.
 */
export function contractSuite(redis, { exclusiveOnly = false } = {}) {
  const pair = async (options) => {
    const all = { redis: redis(), prefix: `${randomUUID().slice(0, 8)}:`, ...options };
    const first = await startLocks(all);
    return [first, all.redis === 'memory' ? first : await startLocks(all)];
  };
  describe('locks', () => lockSuite(pair, { ordered: !exclusiveOnly }));
  describe('nesting', () => nestingSuite(pair));
  if (exclusiveOnly) return;
  describe('once-only work', () => onceSuite(pair));
  describe('permits and readers', () => sharingSuite(pair));
}
