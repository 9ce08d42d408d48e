import { check } from '../chaos/checker.js';

const hold = (from, to, fence, permits = 1) => ({
  type: 'hold',
  key: 'k',
  permits,
  fence,
  from,
  to,
});
const effect = (run, at) => ({ type: 'effect', id: 0, run, claimedAt: at - 1, at });
const write = (value) => ({ type: 'write', key: 'k', value });
const confirmed = { type: 'confirmed', run: 'a' };
const fault = (more) => ({
  name: 'fault',
  from: 2,
  to: 3,
  losesData: false,
  resumed: true,
  ...more,
});

test.each([
  [[], [write(1), write(2), hold(0, 1, 1), hold(2, 5, 3, 0), hold(3, 4, 2, 0), effect('a', 1)], []],
  [['lost update'], [write(1), write(1), effect('a', 1)], []],
  [['two holders'], [hold(0, 2, 1), hold(1, 3, 2, 0), effect('a', 1)], []],
  [['two holders'], [hold(0, 9, 1, 2), hold(1, 9, 2, 2), hold(2, 9, 3, 2), effect('a', 1)], []],
  [['fence fell'], [hold(0, 1, 2, 0), hold(2, 3, 2), effect('a', 1)], []],
  [['lost message'], [], []],
  [['lost message'], [{ type: 'ack', id: 0, at: 0 }, effect('a', 1)], []],
  [['ran twice'], [effect('a', 1), effect('b', 9)], []],
  [['ran twice'], [effect('a', 1), confirmed, effect('b', 9)], [fault()]],
  [[], [effect('a', 1), effect('b', 9)], [fault()]],
  [[], [effect('a', 1), confirmed, effect('b', 9)], [fault({ losesData: true })]],
  [['did not resume'], [effect('a', 1)], [fault({ resumed: false })]],
])('the checker finds %j in history %#', (rules, history, faults) => {
  expect(check(history, faults, 1).violations.map(({ rule }) => rule)).toEqual(rules);
});
