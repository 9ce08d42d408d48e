import { setImmediate as turn, setTimeout as sleep } from 'node:timers/promises';
import { clock } from '../tools/clock.js';
import { serve } from '../tools/processes.js';
import { type Contestant, createContestant, type Target } from './contestants.js';
import type { Workload } from './workloads.js';

export interface Tally {
  calls: number;
  endedAt: number;
  /** On one key: when each call asked, entered and left, in a flat list. */
  times: number[];
  /** Runs beyond one for each message, or short of it. */
  wrongRuns: number;
}

let contestant: Contestant;

async function run(
  workload: Workload,
  round: string,
  startAt: number,
  endAt: number,
): Promise<Tally> {
  const { keys, work, callers } = workload;
  const times: number[] = [];
  let [calls, sent, messages, runs] = [0, 0, 0, 0];
  const count = async (): Promise<void> => {
    runs++;
  };

  const call = (caller: number): Promise<unknown> => {
    if (keys === 'own') return contestant.lock(`item:${caller}`, count, workload);
    if (keys === 'pair')
      return contestant.lock([`from:${caller}`, `to:${caller}`], count, workload);
    if (keys === 'messages') {
      // Some duplicates meet their first run in progress, and some find it done.
      const index =
        ++sent % 4 === 0 ? Math.max(0, messages - 1 - ((sent * 7919) % 1000)) : messages++;
      return contestant.once(`${round}-${index}`, count);
    }
    const askedAt = clock();
    const hold = async (): Promise<void> => {
      const enteredAt = clock();
      await (work === 'turn' ? turn() : sleep(work));
      times.push(askedAt, enteredAt, clock());
    };
    return contestant.lock('hot', hold, workload);
  };

  await sleep(Math.max(0, startAt - clock()));
  const loop = async (_: unknown, caller: number): Promise<void> => {
    for (; clock() < endAt; calls++) await call(caller);
  };
  await Promise.all(Array.from({ length: callers }, loop));
  const endedAt = clock();
  // Sending the tally takes a while, and must not delay the other processes' last calls.
  await sleep(100);
  return { calls, endedAt, times, wrongRuns: keys === 'messages' ? runs - messages : 0 };
}

const api = {
  async start(name: string, target: Target): Promise<void> {
    contestant = await createContestant(name, target);
  },
  run,
};
export type CallerApi = typeof api;
serve(api);
