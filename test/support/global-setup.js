import { redisBinary } from '../../tools/redis-binary.ts';

export default function requireRedis() {
  try {
    redisBinary();
  } catch (error) {
    console.error(`\n${error.message}`);
    process.exit(1);
  }
}
