// Package simulation tests the cluster's protocols by deterministic simulation. It runs the real coordinator, placement,
// replication and lease code, over real stores in memory, with simulated clocks, network and disks.
//
// Messages are lost, late and repeated, clocks drift, and nodes freeze and die. Disks lose their latest writes, hang, and
// are damaged, rolled back and lost. Second faults are injected during each kind of recovery. Afterwards the clients'
// history must be linearizable, and no write may be missing that the faults do not excuse.
//
// One seed decides everything, since only one task runs at a time. RDRAM_TEST_SEED repeats a run and prints its faults
// and maps. RDRAM_TEST_RUNS sets how many random seeds are tried.
//
// Two things are taken as given. One is Raft: there is one log, and a commit succeeds only in the latest term. The other
// is what package store promises of its disk, which the simulated disk keeps.
//
// # Files
//
//	simulation_test.go  the course of one run, and the main tests
//	scheduler_test.go   simulated time, tasks and the network
//	node_test.go        a node and the leader: what packages node and membership do in the product
//	disk_test.go        the simulated data folder
//	client_test.go      clients, which record the history
//	fault_test.go       the faults
//	oracle_test.go      what must hold at the end
//	cache_test.go       a cache with one replica, and when its keys may vanish
//	backfill_test.go    the cost of a backfill
//	leader_test.go      the leader's load with 1,000 nodes, which are scripts
//	planted_test.go     proof that the simulation finds deliberate bugs
//	trace_test.go       the printing of a run
package simulation
