export interface Plan {
  rounds: number;
  seconds: number;
  /** Leaves out the rows whose names do not match. */
  only: RegExp;
}

export function median(values: number[]): number {
  return values.toSorted((a, b) => a - b)[values.length >> 1] ?? NaN;
}

export function progress(text: string): void {
  process.stderr.write(process.stderr.isTTY ? `\r\x1b[K${text}` : text && `${text}\n`);
}

/** Measures each row once to warm up, then in rounds that take turns, each from another start. */
export async function interleave<Result>(
  title: string,
  rows: string[],
  { rounds, seconds }: Plan,
  measure: (row: string, seconds: number) => Promise<Result>,
): Promise<Map<string, Result[]>> {
  const results = new Map(rows.map((row) => [row, [] as Result[]]));
  for (let round = 0; round <= rounds; round++) {
    progress(`${title}: ${round === 0 ? 'warming up' : `round ${round} of ${rounds}`}`);
    const first = Math.floor((round * rows.length) / (rounds + 1));
    for (const row of [...rows.slice(first), ...rows.slice(0, first)]) {
      const result = await measure(row, round === 0 ? Math.min(seconds, 1) : seconds);
      if (round > 0) results.get(row)?.push(result);
    }
  }
  return results;
}
