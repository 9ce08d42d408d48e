import { Queue } from 'bullmq';
import { afterTest, sharedRedis, startProcess, until } from '../support/app.js';

const redis = sharedRedis();

let queue;
beforeEach(() => {
  queue = new Queue('mail', { connection: { host: '127.0.0.1', port: redis.port } });
  afterTest(() => queue.close());
});

const reaches = (job, state) =>
  until(async () => (await job.getState()) === state && queue.getJob(job.id));

test('a stalled job that is run again takes effect once, and keeps its result', async () => {
  const dying = await startProcess('worker', redis.port, true);
  const job = await queue.add('send', { text: 'hello' });
  await until(() => dying.notes.includes('hanging'));
  await dying.kill();
  const next = await startProcess('worker', redis.port, false);
  expect(await reaches(job, 'completed')).toMatchObject({
    returnvalue: `hello from ${dying.child.pid}`,
    attemptsStarted: 2,
  });
  expect([dying.notes, next.notes]).toEqual([['sent hello', 'hanging'], []]);
});

test('a job id that is used again for new work is no duplicate', async () => {
  const worker = await startProcess('worker', redis.port, false);
  for (const text of ['first', 'second']) {
    const job = await queue.add('send', { text }, { jobId: 'digest' });
    await reaches(job, 'completed');
    await job.remove();
  }
  await until(() => worker.notes.length === 2);
  expect(worker.notes).toEqual(['sent first', 'sent second']);
});

test('a job that meets a busy lock is put off, and keeps its one attempt', async () => {
  await startProcess('worker', redis.port, false);
  await redis.client.set('lock:mailbox', 'foreign');
  const job = await queue.add('send', { text: 'hello' });
  await reaches(job, 'delayed');
  await redis.client.del('lock:mailbox');
  expect(await reaches(job, 'completed')).toMatchObject({ attemptsMade: 1 });
});
