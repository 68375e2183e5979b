# A small Flink on one machine, as `make test-flink` starts it: a JobManager, and TaskManagers with one slot each.

# Any cluster needs these. Without a restart strategy, Flink fails a job at the first lost worker.
web.submit.enable: true
restart-strategy.type: exponential-delay
restart-strategy.exponential-delay.attempts-before-reset-backoff: 10
# Flink 2 also needs this, or a job cannot go on without a lost TaskManager. Leave it out on Flink 1.
# jobmanager.scheduler: adaptive

taskmanager.numberOfTaskSlots: 1
# A lost TaskManager is noticed after two missed beats.
heartbeat.interval: 1000

rest.address: localhost
rest.bind-address: localhost
rest.port: 8081
jobmanager.rpc.address: localhost
jobmanager.bind-host: localhost
taskmanager.host: localhost
taskmanager.bind-host: localhost

# Only lists of units and receipts pass through Java. The memory that matters is the Python workers'.
# Every size is spelt out because the tests start Java without Flink's scripts, which would derive them.
jobmanager.memory.heap.size: 768m
taskmanager.cpu.cores: 1
taskmanager.memory.framework.heap.size: 128m
taskmanager.memory.framework.off-heap.size: 128m
taskmanager.memory.task.heap.size: 384m
taskmanager.memory.task.off-heap.size: 128m
taskmanager.memory.managed.size: 128m
taskmanager.memory.network.min: 64m
taskmanager.memory.network.max: 64m
taskmanager.memory.jvm-metaspace.size: 512m
taskmanager.memory.jvm-overhead.min: 192m
taskmanager.memory.jvm-overhead.max: 192m
