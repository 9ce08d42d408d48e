import 'reflect-metadata';
import { killAll } from '../../tools/processes.js';
import { cleanUp } from './app.js';

afterEach(cleanUp);
afterAll(killAll);
