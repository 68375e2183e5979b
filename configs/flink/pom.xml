<?xml version="1.0" encoding="UTF-8"?>
<!-- Packs Beam's Flink runner into one jar, for a Maven mirror that lacks Beam's ready-made job server. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tokcore</groupId>
  <artifactId>beam-flink</artifactId>
  <version>1</version>

  <properties>
    <beam.version>2.77.0</beam.version>
    <flink.minor>1.20</flink.minor>
    <into>${project.basedir}/../../build/flink</into>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.beam</groupId>
      <artifactId>beam-runners-flink-${flink.minor}</artifactId>
      <version>${beam.version}</version>
      <exclusions>
        <!-- The cluster has Flink, and only the Python workers touch storage. -->
        <exclusion>
          <groupId>org.apache.flink</groupId>
          <artifactId>*</artifactId>
        </exclusion>
        <exclusion>
          <groupId>org.apache.beam</groupId>
          <artifactId>beam-sdks-java-extensions-google-cloud-platform-core</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <directory>${into}</directory>
    <finalName>beam-flink</finalName>
    <defaultGoal>jar:jar shade:shade</defaultGoal>
    <plugins>
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <version>3.4.2</version>
        <configuration>
          <forceCreation>true</forceCreation>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-shade-plugin</artifactId>
        <version>3.6.0</version>
        <configuration>
          <createDependencyReducedPom>false</createDependencyReducedPom>
          <filters>
            <filter>
              <!-- One jar's signature does not hold for the merged jar. -->
              <artifact>*:*</artifact>
              <excludes>
                <exclude>META-INF/*.SF</exclude>
                <exclude>META-INF/*.RSA</exclude>
                <exclude>META-INF/*.DSA</exclude>
              </excludes>
            </filter>
          </filters>
          <transformers>
            <transformer implementation="org.apache.maven.plugins.shade.resource.ServicesResourceTransformer"/>
          </transformers>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
