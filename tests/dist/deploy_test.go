package dist

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/remotedram/remotedram/internal/testbed"
)

func TestTheArchiveNeedsOnlyGlibc(t *testing.T) {
	glibc := regexp.MustCompile(`^(ld-linux.*|lib(c|m|dl|rt|pthread|resolv)\.so\.\d)$`)
	files, _ := filepath.Glob(root + "/lib/remotedram/*.so*")
	modules, _ := filepath.Glob(root + "/lib/remotedram/ucx/*")
	for _, file := range append(append(files, modules...), root+"/bin/rdram", root+"/lib/librdram.so") {
		if strings.Contains(file, "cuda") || strings.Contains(file, "_gda") {
			continue // UCX does without these where there is no CUDA
		}
		command := exec.Command("ldd", file)
		// A library or module is loaded by a program that has found its siblings already.
		if command.Env = []string{}; strings.Contains(file, "/lib/remotedram/") {
			command.Env = []string{"LD_LIBRARY_PATH=" + root + "/lib/remotedram"}
		}
		for line := range strings.Lines(run(t, command)) {
			if name, place, linked := strings.Cut(strings.TrimSpace(line), " => "); linked && !strings.HasPrefix(place, root) && !glibc.MatchString(name) {
				t.Errorf("%s needs %s from %s", file, name, place)
			}
		}
	}
}

func TestTheManualsStepsGiveASecuredCluster(t *testing.T) {
	s := newSite(t)
	var steps []string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(read(t, "docs/start.md"), -1) {
		steps = append(steps, block[1])
	}
	unpack, secrets, serve, use, team := steps[0], steps[1], steps[2], steps[3], steps[4]
	run(t, s.shell(0, "cp "+root+"/../*.tar.gz .\n"+unpack+secrets))
	path := unpack[strings.Index(unpack, "export"):]
	var nodes []testbed.Node
	for host := range 3 {
		own := strings.Replace(serve, "--listen node1", fmt.Sprint("--listen node", host+1), 1)
		nodes = append(nodes, testbed.Ready(testbed.Spawn(t, s.shell(host, path+"exec "+own))))
	}
	s.awaitHealthy()
	wantWords(t, run(t, s.shell(clientHost, path+use+team)), "healthy", "3 of 3", "hello", "ok    clock")
	for _, node := range nodes {
		node.Signal(syscall.SIGHUP)
		testbed.Await(t, "the reload", func() bool { return strings.Contains(node.Log(), "reloaded") })
	}
	wantWords(t, run(t, s.shell(clientHost, path+"export RDRAM_ADDR=node2 RDRAM_TLS_CA=secrets/ca.pem\n"+steps[5]+`
		! rdram get greeting
		! RDRAM_TOKEN_FILE= rdram ls
		! RDRAM_TLS_CA= rdram ls`)), "vision/notes", "may use only keys", "needs a token", "needs TLS")
}

func TestBeyondLoopbackNeedsCredentials(t *testing.T) {
	s := newSite(t)
	const tokens = "export RDRAM_TOKENS='a admin a-secret-of-enough-length'; "
	for _, script := range []string{"rdram serve --listen node1", "rdram serve --listen :7400", "RDRAM_LISTEN=[::] rdram serve", tokens + "rdram serve --listen node1"} {
		wantWords(t, run(t, s.rdram(0, script+" || echo code $?")), "rdram secrets", "--insecure", "code 2")
	}
	wantWords(t, run(t, s.rdram(0, "rdram proxy --listen node1 || echo code $?")), "only on loopback", "code 2")
	testbed.Ready(testbed.Spawn(t, s.rdram(0, tokens+"exec rdram serve --listen node1 --memory 8MiB --insecure")))
	// A token does not leave its host in the open unless its user says so.
	wantWords(t, run(t, s.rdram(clientHost, "export RDRAM_ADDR=node1 RDRAM_TOKEN=a-secret-of-enough-length; ! rdram ls; rdram status --plain-token")), "needs a token", "healthy")
}

func TestOtherUsersGetNoSharedMemoryAndNoProxy(t *testing.T) {
	s := newSite(t)
	program := testbed.Program(t, "rdram")
	for port, users := range map[int]string{7400: "", 7401: "nobody", 7402: "any"} {
		testbed.Ready(testbed.Spawn(t, s.Command(0, program, "serve", "--memory=8MiB", fmt.Sprint("--listen=", port), "--shm-users="+users)))
	}
	wantWords(t, run(t, s.rdram(0, "! rdram ls --transport shm; rdram doctor --memory 8MiB")), "shares no memory with user 65534", "by ucx", "add your user")
	run(t, s.rdram(0, "rdram ls --transport shm --addr 7401; rdram ls --transport shm --addr 7402"))

	testbed.Ready(testbed.Spawn(t, s.Command(0, program, "proxy", "--listen=7500")))
	// gRPC greets those that it is given.
	const greeting = "exec 3</dev/tcp/127.0.0.1/7500; head -c 9 <&3 | wc -c"
	if own, other := run(t, s.Command(0, "bash", "-c", greeting)), run(t, s.shell(0, greeting)); own != "9\n" || other != "0\n" {
		t.Errorf("the proxy sent its own user %q bytes, and another %q", own, other)
	}
}

// local has a deployed node use this machine's folders and sizes.
func (s *site) local(host int) *strings.Replacer {
	return strings.NewReplacer("/opt/remotedram", root, "/etc/remotedram/", "", "/var/lib/remotedram", fmt.Sprint("data", host), "64GiB", "8MiB", "16GiB", "8MiB",
		"listen: node1", "listen: "+s.IP(host), "$(POD).remotedram.$(NAMESPACE).svc", s.IP(host),
		"remotedram-0.remotedram", "node1", "remotedram-1.remotedram", "node2", "remotedram-2.remotedram", "node3")
}

// Each kind of deployment gives one node of a cluster.
func TestTheCommandsOfSystemdKubernetesAndTheContainer(t *testing.T) {
	s := newSite(t)
	run(t, s.rdram(0, "rdram secrets secrets"))
	must(t, os.WriteFile(s.home+"/rdram.yaml", []byte(s.named(s.local(0).Replace(read(t, "deploy/rdram.yaml")))), 0o644))
	unit := regexp.MustCompile(`ExecStart=(.*)`).FindStringSubmatch(read(t, "deploy/remotedram.service"))[1]

	var set struct {
		Spec struct {
			Template struct {
				Spec struct{ Containers []struct{ Args []string } }
			}
		}
	}
	for documents := yaml.NewDecoder(strings.NewReader(read(t, "deploy/kubernetes.yaml"))); set.Spec.Template.Spec.Containers == nil; {
		must(t, documents.Decode(&set))
	}
	var image []string
	for _, match := range regexp.MustCompile(`(?m)^(?:ENTRYPOINT|CMD) (.*)`).FindAllStringSubmatch(read(t, "deploy/Containerfile"), -1) {
		var words []string
		must(t, yaml.Unmarshal([]byte(match[1]), &words))
		image = append(image, words...)
	}
	pod := image[0] + " " + strings.Join(set.Spec.Template.Spec.Containers[0].Args, " ")
	container := "env RDRAM_JOIN=node1 RDRAM_BOOTSTRAP_EXPECT=3 RDRAM_MEMORY=8MiB " + strings.Join(image, " ")
	for host, command := range []string{unit, pod, container} {
		testbed.Ready(testbed.Spawn(t, s.shell(host, "exec "+s.local(host).Replace(command))))
	}
	s.awaitHealthy()
}

func TestTheSlurmScriptWithAStandInForSlurm(t *testing.T) {
	s := newSite(t)
	srun := "while [[ $1 == --* ]]; do shift; done\ntrap 'kill $(jobs -p); wait' TERM\n"
	for host := range 3 {
		srun += fmt.Sprintf("SLURMD_NODENAME=%s ip netns exec %s \"$@\" &\n", s.IP(host), s.Space(host))
	}
	tools := t.TempDir()
	for name, script := range map[string]string{"srun": srun + "wait", "scontrol": s.named(`printf '%s\n' node1 node2 node3`)} {
		must(t, os.WriteFile(filepath.Join(tools, name), []byte("#!/bin/bash\n"+script+"\n"), 0o755))
	}
	job := func(memory, script string) (string, int) {
		command := s.Command(clientHost, root+"/deploy/slurm.sh", "sh", "-c", script)
		command.Dir, command.Env = s.home, []string{
			"PATH=" + tools + ":" + root + "/bin:/usr/sbin:/usr/bin:/bin", "SLURM_JOB_ID=7", "SLURM_JOB_NUM_NODES=3", "SLURM_JOB_NODELIST=node[1-3]", "RDRAM_MEMORY=" + memory,
		}
		// This returns only once the nodes, which have its output open, have ended too.
		output, _ := command.CombinedOutput()
		if left, _ := os.ReadDir(s.home); len(left) > 0 {
			t.Errorf("the job has left %v", left)
		}
		return string(output), command.ProcessState.ExitCode()
	}
	if output, code := job("8MiB", "echo hello | rdram put k && rdram get k && exit 7"); code != 7 || !strings.Contains(output, "hello") {
		t.Errorf("the job ended with %d:\n%s", code, output)
	}
	if output, code := job("lots", "echo ran"); code != 1 || strings.Contains(output, "ran\n") || !strings.Contains(output, "did not start") {
		t.Errorf("a job with no cluster ended with %d:\n%s", code, output)
	}
}

func TestTheManualsLinksLead(t *testing.T) {
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		must(t, err)
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(string(text), -1) {
			target := filepath.Join(filepath.Dir(page), link[1])
			if link[1] == "" {
				target = page
			}
			heading := regexp.MustCompile(`(?im)^#+ ` + strings.ReplaceAll(link[2], "-", `,?[ -]`) + `$`)
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if content, _ := os.ReadFile(target); link[2] != "" && !heading.Match(content) {
				t.Errorf("%s links to %s, which is no heading", page, link[0])
			}
		}
	}
}
