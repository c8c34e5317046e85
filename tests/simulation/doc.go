// Package simulation runs the real coordinator, placement, replica and lease logic, over real engines, in a
// made-up world. Messages are lost, late and repeated, clocks drift, and nodes freeze and die. Disks lose
// their tails, hang, are damaged, rolled back and lost, and further faults strike during each kind of
// recovery. One seed decides everything, and RDRAM_TEST_SEED prints the faults and maps of its run.
//
// Raft is taken as given: there is one log, and a commit succeeds only in the latest term. So is the
// contract of package tier, which the simulated disk keeps.
package simulation
