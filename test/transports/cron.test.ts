import { jest } from '@jest/globals';
import { Cron } from '@nestjs/schedule';
import { ProcessOnce } from 'nestjs-redis-lock';
import { afterTest, sharedRedis, startApp, startProcess, until } from '../support/app.js';

const redis = sharedRedis();

test('three replicas that fire 100 ms apart run each tick once', async () => {
  const replicas = await Promise.all(
    [-100, 0, 100].map((skew) => startProcess('scheduler', redis.url, skew)),
  );
  const ticksOf = (job) =>
    replicas.flatMap(({ notes }) => notes.filter(([name]) => name === job).map(([, tick]) => tick));
  const from = 2 * Math.ceil(Date.now() / 2000 + 0.25);
  await until(() => ticksOf('unguarded').filter((tick) => tick === from + 4).length === 3);
  await Promise.all(replicas.map((replica) => replica.call('close')));

  const runs = (job) =>
    [0, 1, 2, 3].map((offset) => ticksOf(job).filter((tick) => tick === from + offset).length);
  expect([runs('unguarded'), runs('once'), runs('skip')]).toEqual([
    [3, 3, 3, 3],
    [1, 1, 1, 1],
    [1, 0, 1, 0],
  ]);
});

test.each([
  ['* * * * * *', {}, '2027-03-01T10:00:04.980Z', '2027-03-01T10:00:05'],
  ['* * * * * *', {}, '2027-03-01T10:00:05.000Z', '2027-03-01T10:00:05'],
  ['* * * * * *', {}, '2027-03-01T10:00:05.600Z', '2027-03-01T10:00:05'],
  ['*/5 * * * *', {}, '2027-03-01T10:04:58.000Z', '2027-03-01T10:05:00'],
  ['*/5 * * * *', {}, '2027-03-01T10:09:00.000Z', '2027-03-01T10:05:00'],
  ['* * 9 * * *', { timeZone: 'UTC' }, '2027-03-01T11:00:00.300Z', '2027-03-01T09:59:59'],
  ['0 3 * * *', { timeZone: 'Asia/Tokyo' }, '2027-03-01T18:00:30.000Z', '2027-03-01T18:00:00'],
  ['0 3 * * *', { utcOffset: -90 }, '2027-03-01T04:29:59.900Z', '2027-03-01T04:30:00'],
  ['0 0 1 1 *', { timeZone: 'UTC' }, '2027-07-01T00:00:00.000Z', '2027-01-01T00:00:00'],
  [new Date('2027-03-01T10:00:00Z'), {}, '2027-03-01T10:00:02.000Z', '2027-03-01T10:00:00'],
])('%p with %j, fired at %s, is the tick %s', async (time, options, firedAt, tick) => {
  class Jobs {
    @ProcessOnce()
    @Cron(time, options)
    async run() {}
  }
  const jobs = (await startApp({ redis: redis.url }, { providers: [Jobs] })).get(Jobs);
  const clock = jest.spyOn(Date, 'now').mockReturnValue(Date.parse(firedAt));
  afterTest(() => clock.mockRestore());
  await jobs.run();
  expect(await redis.client.keys('message:*')).toEqual([`message:test.Jobs.run:${tick}.000Z`]);
});
