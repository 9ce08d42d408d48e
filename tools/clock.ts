// The largest of several readings is the one that was interrupted least.
const readings = Array.from(
  { length: 100 },
  () => Number(process.hrtime.bigint()) / 1e6 - performance.now(),
);
const offset = Math.max(...readings);

/** Milliseconds on the machine's monotonic clock, comparable between processes. */
export function clock(): number {
  return performance.now() + offset;
}

/** The most spans that were open at one time. */
export function mostAtOnce(spans: (readonly [from: number, to: number])[]): number {
  const starts = Float64Array.from(spans, ([from]) => from).sort();
  const ends = Float64Array.from(spans, ([, to]) => to).sort();
  let [most, ended] = [0, 0];
  starts.forEach((start, index) => {
    while (ended < index && (ends[ended] as number) <= start) ended++;
    most = Math.max(most, index + 1 - ended);
  });
  return most;
}
