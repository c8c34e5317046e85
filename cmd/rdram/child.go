package main

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync"
)

// child is a node in a process of this program's.
type child struct {
	address string
	pid     int
	kill    func()
}

func startChild(flags ...string) (*child, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	// Its input ends with this process, however that ends.
	node := exec.Command(program, append([]string{"serve", "--listen=127.0.0.1:0", "--until-input-ends"}, flags...)...)
	node.Stderr, node.Env = os.Stderr, withoutSettings()
	_, inputErr := node.StdinPipe()
	output, outputErr := node.StdoutPipe()
	if err := errors.Join(inputErr, outputErr); err != nil {
		return nil, err
	} else if err := node.Start(); err != nil {
		return nil, err
	}
	c := &child{pid: node.Process.Pid, kill: sync.OnceFunc(func() {
		_ = node.Process.Kill()
		_ = node.Wait()
	})}
	line, _ := bufio.NewReader(output).ReadString('\n')
	var ready bool
	if c.address, ready = strings.CutPrefix(strings.TrimSpace(line), "ready "); !ready {
		c.kill()
		return nil, errors.New("the node did not start")
	}
	return c, nil
}
