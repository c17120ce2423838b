// Reductions over a workgroup. Every thread must call them, and gets the result.

shared float subgroup_results[kSubgroups];

float workgroup_sum(float x) {
  subgroup_results[gl_SubgroupID] = subgroupAdd(x);
  barrier();
  float sum = 0;
  for (uint i = gl_SubgroupInvocationID; i < kSubgroups; i += kLanes) sum += subgroup_results[i];
  barrier();
  return subgroupAdd(sum);
}

float workgroup_max(float x) {
  subgroup_results[gl_SubgroupID] = subgroupMax(x);
  barrier();
  for (uint i = gl_SubgroupInvocationID; i < kSubgroups; i += kLanes) {
    x = max(x, subgroup_results[i]);
  }
  barrier();
  return subgroupMax(x);
}
