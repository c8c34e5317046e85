# A secured cluster of three nodes with data folders. docs/deploy.md says how to make the image and the secret.
apiVersion: v1
kind: Service
metadata:
  name: remotedram
spec:
  clusterIP: None
  # Nodes must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: {app: remotedram}
  ports:
    - {name: rdram, port: 7400}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: remotedram
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: remotedram}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: remotedram
spec:
  serviceName: remotedram
  replicas: 3
  podManagementPolicy: Parallel
  # A rolling restart or upgrade leaves each pod this long for its backfill. docs/deploy.md says what to do if that is too short.
  minReadySeconds: 30
  selector:
    matchLabels: {app: remotedram}
  template:
    metadata:
      labels: {app: remotedram}
    spec:
      # Long enough for --handover-timeout, and for saving the remaining keys to disk afterwards.
      terminationGracePeriodSeconds: 1200
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: remotedram}
      initContainers:
        # DNS may lack a new pod's name for a while, or still have the previous pod's address. A node resolves its
        # own name only once, so this container first waits until DNS is right. It wants several right answers in a
        # row, because the answers may come from different caches.
        - name: await-own-name
          image: remotedram
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -c
            - |
              name=$POD.remotedram.$NAMESPACE.svc right=0
              for try in `seq 300`; do
                if getent ahosts "$name" | cut -d ' ' -f 1 | grep -qxF "$POD_IP"; then right=`expr $right + 1`; else right=0; fi
                [ $right -lt 3 ] || exit 0
                sleep 1
              done
              echo "$name does not resolve to $POD_IP; check the Service" >&2
              exit 1
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
      containers:
        - name: node
          image: remotedram
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7400
            - --advertise=$(POD).remotedram.$(NAMESPACE).svc
            - --join=remotedram-0.remotedram,remotedram-1.remotedram,remotedram-2.remotedram
            - --bootstrap-expect=3
            - --memory=16GiB
            - --data-dir=/var/lib/remotedram/data
            - --secrets=/etc/remotedram/secrets
            - --log-format=json
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # The node records a disk failure in this folder, so that the container's next start knows about it.
            - {name: XDG_STATE_HOME, value: /run/remotedram}
          ports:
            - {name: rdram, containerPort: 7400}
            - {name: gossip, containerPort: 7400, protocol: UDP}
          readinessProbe:
            grpc: {port: 7400}
            periodSeconds: 2
          resources:
            # For RDMA, add your device plugin's resource here.
            requests: {cpu: "2", memory: 18Gi}
            limits: {memory: 18Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: secrets, mountPath: /etc/remotedram/secrets, readOnly: true}
            - {name: data, mountPath: /var/lib/remotedram}
            - {name: state, mountPath: /run/remotedram}
      volumes:
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: secrets
          secret: {secretName: remotedram, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
