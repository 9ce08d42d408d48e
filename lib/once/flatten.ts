import { type Flatten, hasToJson } from './codec.js';

interface RuleStorage {
  getStrategy(target: unknown): string;
  getExcludedMetadatas(target: unknown): unknown[];
  getExposedMetadatas(target: unknown): unknown[];
  findTransformMetadatas(target: unknown, property: string, direction: number): unknown[];
}

function asJson(instance: object): unknown {
  return hasToJson(instance) ? instance.toJSON() : { ...instance };
}

/** Stores an instance by its `toJSON` and, where the app has class-transformer, by its rules. */
export async function loadFlatten(): Promise<Flatten> {
  let transformer: typeof import('class-transformer');
  try {
    transformer = await import('class-transformer');
  } catch (error) {
    if (String((error as { code?: string }).code).includes('MODULE_NOT_FOUND')) return asJson;
    throw error;
  }
  // @ts-expect-error: the package has no types at this path, and no other way to list its rules.
  const storage = (await import('class-transformer/cjs/storage.js')) as {
    defaultMetadataStorage: RuleStorage;
  };
  const rules = storage.defaultMetadataStorage;
  const { instanceToPlain, TransformationType } = transformer;

  // A class without rules is left alone: class-transformer would take apart the ids and maps in it.
  const hasRules = (instance: object): boolean => {
    const type = instance.constructor;
    return (
      rules.getStrategy(type) !== 'none' ||
      rules.getExcludedMetadatas(type).length + rules.getExposedMetadatas(type).length > 0 ||
      Object.keys(instance).some(
        (name) =>
          rules.findTransformMetadatas(type, name, TransformationType.CLASS_TO_PLAIN).length > 0,
      )
    );
  };

  return (instance) => {
    if (!hasRules(instance)) return asJson(instance);
    const allowed = instanceToPlain(instance) as Record<string, unknown>;
    const json = hasToJson(instance) ? asJson(instance) : allowed;
    if (typeof json !== 'object' || json === null || json === allowed) return json;
    // With both, a field stays hidden if either hides it.
    return Object.fromEntries(
      Object.entries(json).flatMap(([name, value]) => {
        if (Object.hasOwn(allowed, name)) return [[name, allowed[name]]];
        return Object.hasOwn(instance, name) ? [] : [[name, value]];
      }),
    );
  };
}
