import { type Effect, type Entry, type FaultRecord, type Holding, ofType } from './history.js';

export type Rule =
  'lost update' | 'two holders' | 'fence fell' | 'lost message' | 'ran twice' | 'did not resume';

export interface Verdict {
  violations: { rule: Rule; detail: string }[];
  /** Second runs that the guarantees allow. */
  excusedRepeats: number;
}

/** `messages` were sent, with ids from 0. */
export function check(history: Entry[], faults: FaultRecord[], messages: number): Verdict {
  const verdict: Verdict = { violations: [], excusedRepeats: 0 };
  const report = (rule: Rule, detail: unknown): void =>
    void verdict.violations.push({ rule, detail: JSON.stringify(detail) });

  // Each write stores what it read plus one, so a value written twice is an update lost.
  const written = new Set<string>();
  for (const write of ofType(history, 'write')) {
    const name = `${write.key}=${write.value}`;
    if (written.has(name)) report('lost update', name);
    written.add(name);
  }

  for (const holds of Map.groupBy(ofType(history, 'hold'), ({ key }) => key).values()) {
    let open: Holding[] = [];
    let [highest, highestExclusive] = [0, 0];
    for (const hold of holds.sort((a, b) => a.from - b.from)) {
      open = [...open.filter(({ to }) => to > hold.from), hold];
      if (open.some(({ permits }) => permits > 0 && open.length > permits))
        report('two holders', open);
      if (hold.fence === undefined) continue;
      if (hold.fence <= (hold.permits === 1 ? highest : highestExclusive))
        report('fence fell', hold);
      highest = Math.max(highest, hold.fence);
      if (hold.permits === 1) highestExclusive = highest;
    }
  }

  const effects = Map.groupBy(
    ofType(history, 'effect').sort((a, b) => a.at - b.at),
    ({ id }) => id,
  );
  const acks = Map.groupBy(ofType(history, 'ack'), ({ id }) => id);
  const confirmed = new Set(ofType(history, 'confirmed').map(({ run }) => run));
  const during = (from: number, to: number): FaultRecord[] =>
    faults.filter((fault) => fault.from <= to && fault.to >= from);
  for (let id = 0; id < messages; id++) {
    const runs = effects.get(id) ?? [];
    const doneAt = runs[0]?.at ?? Infinity;
    // A delivery that was acknowledged before any effect would never have come again.
    if (runs.length === 0 || acks.get(id)?.some(({ at }) => at < doneAt))
      report('lost message', id);
    runs.sort((a, b) => a.claimedAt - b.claimedAt);
    runs.slice(1).forEach((second, index) => {
      const first = runs[index] as Effect;
      const excuses = ({ losesData }: FaultRecord): boolean =>
        losesData || !confirmed.has(first.run);
      if (during(first.claimedAt, second.claimedAt).some(excuses)) verdict.excusedRepeats++;
      else report('ran twice', [first, second]);
    });
  }

  for (const fault of faults) if (!fault.resumed) report('did not resume', fault);
  return verdict;
}
